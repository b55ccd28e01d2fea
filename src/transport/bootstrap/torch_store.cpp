#include "transport/bootstrap/torch_store.hpp"

#include <cstring>

namespace roundel::detail {
namespace {

constexpr std::uint32_t kClientMagic = 0x3C85F7CE;

enum class Query : std::uint8_t { Validate = 0, Set = 1, Get = 3, Add = 4, Check = 5, Append = 9 };

/// Numbers travel in the host's byte order.
std::string bytes_of(auto value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }

std::string with_length(const std::string& text) {
  return bytes_of(std::uint64_t{text.size()}) + text;
}

}  // namespace

TorchStore::TorchStore(const std::string& host, int port)
    : connection_(Connection::to(host, port)) {
  connection_.send(bytes_of(Query::Validate) + bytes_of(kClientMagic));
  get("");
  // From now on, do not time out: a silent store means that torchrun is suspended, and Ctrl-Z does
  // not stop its ranks.
  time_to_answer_ = std::chrono::years(1);
}

void TorchStore::set(const std::string& key, const std::string& value) {
  connection_.send(bytes_of(Query::Set) + encode_key(key) + with_length(value));
}

std::optional<std::string> TorchStore::get(const std::string& key) {
  connection_.send(bytes_of(Query::Check) + bytes_of(std::uint64_t{1}) + encode_key(key));
  if (connection_.receive(1, time_to_answer_).front() != 0) return std::nullopt;
  connection_.send(bytes_of(Query::Get) + encode_key(key));
  return connection_.receive(receive_number(), time_to_answer_);
}

void TorchStore::append(const std::string& key, const std::string& value) {
  connection_.send(bytes_of(Query::Append) + encode_key(key) + with_length(value));
}

std::int64_t TorchStore::add(const std::string& key, std::int64_t amount) {
  connection_.send(bytes_of(Query::Add) + encode_key(key) + bytes_of(amount));
  return receive_number();
}

// PyTorch's own client puts a slash before each key.
std::string TorchStore::encode_key(const std::string& key) const {
  return with_length(fmt::format("/roundel/{}/{}", folder_, key));
}

std::int64_t TorchStore::receive_number() {
  std::int64_t number = 0;
  std::memcpy(&number, connection_.receive(sizeof number, time_to_answer_).data(), sizeof number);
  return number;
}

}  // namespace roundel::detail
