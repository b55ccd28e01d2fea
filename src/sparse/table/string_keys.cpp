#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "roundel/sparse/table.hpp"

namespace roundel::sparse {
namespace {

/// SipHash-2-4 with a key of zeros. TensorFlow has it as a stock op, so a served model can use it.
class SipHash {
 public:
  void absorb(std::uint64_t word) {
    v_[3] ^= word;
    mix(2);
    v_[0] ^= word;
  }

  std::uint64_t finish() {
    v_[2] ^= 0xff;
    mix(4);
    return v_[0] ^ v_[1] ^ v_[2] ^ v_[3];
  }

 private:
  void add_and_rotate(int to, int from, int bits) {
    v_[to] += v_[from];
    v_[from] = std::rotl(v_[from], bits) ^ v_[to];
  }

  void mix(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      add_and_rotate(0, 1, 13);
      v_[0] = std::rotl(v_[0], 32);
      add_and_rotate(2, 3, 16);
      add_and_rotate(0, 3, 21);
      add_and_rotate(2, 1, 17);
      v_[2] = std::rotl(v_[2], 32);
    }
  }

  std::array<std::uint64_t, 4> v_{0x736f6d6570736575, 0x646f72616e646f6d, 0x6c7967656e657261,
                                  0x7465646279746573};
};

}  // namespace

std::int64_t key_of(std::string_view text) {
  SipHash hash;
  std::uint64_t last = std::uint64_t{text.size()} << 56;
  for (std::uint64_t word = 0; text.size() >= sizeof word; text.remove_prefix(sizeof word)) {
    std::memcpy(&word, text.data(), sizeof word);
    hash.absorb(word);
  }
  text.copy(reinterpret_cast<char*>(&last), text.size());
  hash.absorb(last);
  return static_cast<std::int64_t>(hash.finish() % std::numeric_limits<std::int64_t>::max());
}

}  // namespace roundel::sparse
