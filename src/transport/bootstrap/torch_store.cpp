#include "transport/bootstrap/torch_store.hpp"

#include <cstdint>
#include <cstring>
#include <memory>

#include "os/socket.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr Time kTimeToAnswer = std::chrono::seconds(30);
constexpr std::uint32_t kClientMagic = 0x3C85F7CE;

enum class Query : std::uint8_t { Validate = 0, Set = 1, Get = 3, Check = 5 };

/// Numbers travel in the host's byte order.
std::string bytes_of(auto value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }

std::string with_length(const std::string& text) {
  return bytes_of(std::uint64_t{text.size()}) + text;
}

/// PyTorch's own client puts a slash before each key.
std::string key() { return with_length(std::string("/") + kAddressKey); }

class TorchStore {
 public:
  TorchStore(const std::string& host, int port) : connection_(Connection::to(host, port)) {
    connection_.send(bytes_of(Query::Validate) + bytes_of(kClientMagic));
  }

  void set(const std::string& value) {
    connection_.send(bytes_of(Query::Set) + key() + with_length(value));
  }

  std::string get() {
    connection_.send(bytes_of(Query::Check) + bytes_of(std::uint64_t{1}) + key());
    if (connection_.receive(1, kTimeToAnswer).front() != 0) return {};
    connection_.send(bytes_of(Query::Get) + key());
    std::uint64_t length = 0;
    std::memcpy(&length, connection_.receive(sizeof length, kTimeToAnswer).data(), sizeof length);
    return connection_.receive(length, kTimeToAnswer);
  }

 private:
  Connection connection_;
};

}  // namespace

SharedValue address_in_torch_store(const std::string& host, int port) {
  // torchrun has reached the store before it starts a rank, so a failure will not pass.
  try {
    const auto store = std::make_shared<TorchStore>(host, port);
    store->get();
    return {[store](const std::string& value) { store->set(value); },
            [store] { return store->get(); }};
  } catch (const Error& error) {
    fail(ErrorCode::System,
         "cannot use torchrun's store at {}:{} ({}). Before PyTorch 2.2 it serves only "
         "roundel.torch: upgrade PyTorch, or start the job with roundelrun",
         host, port, error.what());
  }
}

}  // namespace roundel::detail
