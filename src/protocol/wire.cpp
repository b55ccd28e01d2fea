#include "protocol/wire.hpp"

#include <array>
#include <bit>
#include <type_traits>
#include <utility>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

template <class T, class Record>
concept Is = std::is_same_v<std::remove_const_t<T>, Record>;

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <class T>
concept List = requires(T list) { list.resize(0); };

template <class T>
concept Variant = requires(T variant) { variant.valueless_by_exception(); };

// Each record lists its fields once, for the Writer and the Reader alike.
void fields(auto& io, Is<Action> auto& a) {
  io(a.collective, a.op, a.compression, a.root, a.prescale, a.postscale, a.device);
}
void fields(auto& io, Is<TensorType> auto& t) { io(t.dtype, t.shape); }
void fields(auto& io, Is<Signature> auto& s) { io(s.action, s.tensors); }
void fields(auto& io, Is<Arrival> auto& a) { io(a.time, a.rank); }
void fields(auto& io, Is<Extent> auto& e) { io(e.rank, e.rows); }
void fields(auto& io, Is<MismatchGroup> auto& f) { io(f.signature, f.ranks); }
void fields(auto& io, Is<ReadyRequest> auto& v) {
  io(v.key, v.signature, v.in_arena, v.last, v.extents, v.absent, v.mismatch_groups, v.exited);
}
void fields(auto& io, Is<Joined> auto& j) { io(j.arrival, j.has_exited); }
void fields(auto& io, Is<Batch::Entry> auto& e) { io(e.key, e.last, e.rows); }
void fields(auto& io, Is<Batch> auto& b) { io(b.entries, b.in_arena, b.absent); }
void fields(auto& io, Is<Rejection> auto& r) { io(r.key, r.message, r.absent, r.exited_rank); }
void fields(auto& io, Is<Shutdown> auto& c) { io(c.cause, c.code, c.abrupt, c.origin_rank); }
void fields(auto& io, Is<OpInfo> auto& s) { io(s.key, s.collective); }
void fields(auto& io, Is<StallNotice> auto& c) { io(c.op_infos, c.age); }
void fields(auto& io, Is<StallQuery> auto& i) { io(i.op_infos); }
void fields(auto& io, Is<StallReply> auto& a) {
  io(a.rank, a.submitted, a.in_flight, a.in_flight_count, a.awaited_count, a.blocked, a.joined);
}
void fields(auto& io, Is<Tracing> auto& t) { io(t.on); }
void fields(auto& io, Is<Event> auto& e) {
  io(e.kind, e.op_info, e.begin, e.end, e.peer, e.count, e.bytes, e.error);
}
void fields(auto& io, Is<Trace> auto& t) { io(t.rank, t.events, t.last); }
void fields(auto& /*io*/, Is<ShutdownAck> auto& /*ack*/) {}

// Scales are nearly always 1.0, which this turns into a one-byte number.
constexpr auto kBitsOfOne = std::bit_cast<std::uint64_t>(1.0);

/// Numbers take seven bits a byte, low bits first; strings and lists start with their length, and
/// variants with their index.
class Writer {
 public:
  explicit Writer(std::string& message) : message_(message) {}

  void operator()(const auto&... values) { (put(values), ...); }
  void write(const auto&... values) {
    (*this)(values...);
    flush();
  }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (Number<T>) {
      auto rest = static_cast<std::uint64_t>(value);
      if (used_ + kLongestNumber > numbers_.size()) flush();
      char* next = &numbers_[used_];
      for (; rest >= 0x80; rest >>= 7) *next++ = static_cast<char>(rest | 0x80);
      *next++ = static_cast<char>(rest);
      used_ = next - numbers_.data();
    } else if constexpr (std::is_same_v<T, double>) {
      put(std::bit_cast<std::uint64_t>(value) ^ kBitsOfOne);
    } else if constexpr (std::is_same_v<T, std::string>) {
      put(value.size());
      flush();
      message_.append(value);
    } else if constexpr (std::is_same_v<T, Time>) {
      put(value.count());
    } else if constexpr (Variant<T>) {
      put(value.index());
      std::visit([&](const auto& held) { this->put(held); }, value);
    } else if constexpr (List<T>) {
      put(value.size());
      for (const auto& item : value) put(item);
    } else {
      fields(*this, value);
    }
  }

  void flush() { message_.append(numbers_.data(), std::exchange(used_, 0)); }

  static constexpr std::size_t kLongestNumber = 10;

  std::string& message_;
  /// Appending each byte to the string would take several times as long.
  std::array<char, 64> numbers_{};
  std::size_t used_ = 0;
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
      value.append(rest_.substr(0, size));
      rest_.remove_prefix(size);
    } else if constexpr (std::is_same_v<T, Time>) {
      value = Time(static_cast<Time::rep>(number()));
    } else if constexpr (Variant<T>) {
      get_alternative<0>(value, number());
    } else if constexpr (List<T>) {
      value.resize(length());
      for (auto& item : value) get(item);
    } else {
      fields(*this, value);
    }
  }

  template <std::size_t Index, class T>
  void get_alternative(T& variant, std::uint64_t index) {
    if constexpr (Index == std::variant_size_v<T>) {
      malformed();
    } else if (index != Index) {
      get_alternative<Index + 1>(variant, index);
    } else {
      get(Index == 0 ? std::get<Index>(variant) : variant.template emplace<Index>());
    }
  }

  std::string_view& rest_;
};

}  // namespace

void append(std::string& message, const ReadyRequest& request) {
  static_assert(std::is_same_v<std::variant_alternative_t<0, Report>, ReadyRequest>);
  Writer(message).write(0, request);
}

void append(std::string& message, const Report& report) { Writer(message).write(report); }

void append(std::string& message, const Decision& decision) { Writer(message).write(decision); }

Report take_report(std::string_view& message) { return Reader(message).take<Report>(); }

Decision take_decision(std::string_view& message) { return Reader(message).take<Decision>(); }

}  // namespace roundel::detail
