#ifndef ROUNDEL_EXPORT_H
#define ROUNDEL_EXPORT_H

#define ROUNDEL_API __attribute__((visibility("default")))

#endif
