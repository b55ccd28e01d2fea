#pragma once

/// Marks a function that the host and a GPU's kernels share.
#ifdef __CUDACC__
#define ROUNDEL_PORTABLE __host__ __device__
#else
#define ROUNDEL_PORTABLE
#endif
