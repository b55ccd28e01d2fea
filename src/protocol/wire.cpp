#include "protocol/wire.hpp"

#include <bit>
#include <type_traits>

#include "core/fail.hpp"

namespace roundel::detail {
namespace {

enum class Tag : std::uint8_t { Vote, Closure, Farewell, Batch, Rejection };

template <class T, class Record>
concept Is = std::is_same_v<std::remove_const_t<T>, Record>;

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <class T>
concept List = requires(T list) {
  list.resize(0);
};

// Each record lists its fields once, for the Writer and the Reader alike.
void fields(auto& io, Is<Signature> auto& s) {
  io(s.collective, s.reduction.dtype, s.reduction.op, s.reduction.prescale, s.reduction.postscale,
     s.root, s.shape);
}
void fields(auto& io, Is<Extent> auto& e) { io(e.rank, e.rows); }
void fields(auto& io, Is<Faction> auto& f) { io(f.signature, f.ranks); }
void fields(auto& io, Is<Vote> auto& v) {
  io(v.name, v.signature, v.in_arena, v.extents, v.factions);
}
void fields(auto& io, Is<Batch::Entry> auto& e) { io(e.name, e.rows); }
void fields(auto& io, Is<Batch> auto& b) { io(b.entries, b.in_arena); }
void fields(auto& io, Is<Rejection> auto& r) { io(r.name, r.message); }
void fields(auto& io, Is<Closure> auto& c) { io(c.rank, c.failure); }

// Scales are nearly always 1.0, which this turns into a one-byte number.
constexpr auto kBitsOfOne = std::bit_cast<std::uint64_t>(1.0);

/// Numbers take seven bits a byte, low bits first; strings and lists start with their length.
class Writer {
 public:
  explicit Writer(std::string& message) : message_(message) {}

  void operator()(const auto&... values) { (put(values), ...); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (Number<T>) {
      auto rest = static_cast<std::uint64_t>(value);
      for (; rest >= 0x80; rest >>= 7) message_.push_back(static_cast<char>(rest | 0x80));
      message_.push_back(static_cast<char>(rest));
    } else if constexpr (std::is_same_v<T, double>) {
      put(std::bit_cast<std::uint64_t>(value) ^ kBitsOfOne);
    } else if constexpr (std::is_same_v<T, std::string>) {
      put(value.size());
      message_.append(value);
    } else if constexpr (List<T>) {
      put(value.size());
      for (const auto& item : value) put(item);
    } else {
      fields(*this, value);
    }
  }

  std::string& message_;
};

[[noreturn]] void malformed() { fail(ErrorCode::System, "received a malformed control message"); }

class Reader {
 public:
  explicit Reader(std::string_view& message) : rest_(message) {}

  void operator()(auto&... values) { (get(values), ...); }

  template <class T>
  T take() {
    T value{};
    get(value);
    return value;
  }

 private:
  std::uint64_t number() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<std::uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    malformed();
  }

  std::size_t length() {
    const std::uint64_t value = number();
    if (value > rest_.size()) malformed();
    return value;
  }

  template <class T>
  void get(T& value) {
    if constexpr (Number<T>) {
      value = static_cast<T>(number());
    } else if constexpr (std::is_same_v<T, double>) {
      value = std::bit_cast<double>(number() ^ kBitsOfOne);
    } else if constexpr (std::is_same_v<T, std::string>) {
      const std::size_t size = length();
      value.append(rest_.data(), size);
      rest_.remove_prefix(size);
    } else if constexpr (List<T>) {
      value.resize(length());
      for (auto& item : value) get(item);
    } else {
      fields(*this, value);
    }
  }

  std::string_view& rest_;
};

}  // namespace

void append(std::string& message, const Vote& vote) { Writer{message}(Tag::Vote, vote); }

void append(std::string& message, const Closure& closure) {
  Writer{message}(Tag::Closure, closure);
}

void append(std::string& message, const Farewell& /*farewell*/) { Writer{message}(Tag::Farewell); }

void append(std::string& message, const Decision& decision) {
  if (const auto* batch = std::get_if<Batch>(&decision)) {
    Writer{message}(Tag::Batch, *batch);
  } else if (const auto* rejection = std::get_if<Rejection>(&decision)) {
    Writer{message}(Tag::Rejection, *rejection);
  } else {
    append(message, std::get<Closure>(decision));
  }
}

Report take_report(std::string_view& message) {
  Reader reader(message);
  switch (reader.take<Tag>()) {
    case Tag::Vote: return reader.take<Vote>();
    case Tag::Closure: return reader.take<Closure>();
    case Tag::Farewell: return Farewell{};
    default: malformed();
  }
}

Decision take_decision(std::string_view& message) {
  Reader reader(message);
  switch (reader.take<Tag>()) {
    case Tag::Batch: return reader.take<Batch>();
    case Tag::Rejection: return reader.take<Rejection>();
    case Tag::Closure: return reader.take<Closure>();
    default: malformed();
  }
}

}  // namespace roundel::detail
