#pragma once

#include "tensorflow_api.hpp"

namespace roundel::tensorflow {

/// The kernel of RoundelSparse, whose request names one of the calls of roundel::sparse.
void act_on_tables(Context* context);

}  // namespace roundel::tensorflow
