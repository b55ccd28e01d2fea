// Embedding tables that are sharded over the ranks. Failures are thrown as roundel::Error.
#pragma once

#include "roundel/sparse/checkpoint.hpp"
#include "roundel/sparse/context.hpp"
#include "roundel/sparse/lookup.hpp"
#include "roundel/sparse/table.hpp"
