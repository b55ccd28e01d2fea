#pragma once

#include "transport/bootstrap/rendezvous.hpp"

namespace roundel::detail {

/// The key of PyTorch's store that holds the address of Roundel's.
constexpr const char* kAddressKey = "roundel/address";

/// That key of the TCPStore which torchrun holds, reached without PyTorch. This needs the protocol
/// of PyTorch 2.2 or later.
SharedValue address_in_torch_store(const std::string& host, int port);

}  // namespace roundel::detail
