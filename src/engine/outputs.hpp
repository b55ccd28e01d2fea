// The outputs of allgather and alltoall, whose numbers of rows the other ranks decide.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/operations/operation.hpp"

namespace roundel::detail {

/// Gives the operation an error that the other ranks do not share.
void fail_on_this_rank(Operation& operation, const Error& error);

/// Returns the address for the received rows, or null if this rank's output cannot hold them. Such
/// a rank still sends its input, so only its own operation fails. The input may lie in the output,
/// at `own_offset` bytes.
std::byte* prepare_output(Operation& operation, std::size_t index, std::int64_t rows,
                          std::size_t own_offset);

}  // namespace roundel::detail
