// torchrun's store keeps its keys when the ranks restart, so rank 0 picks a new folder (key prefix)
// for each start. Each rank appends a line with a random word to the folder's key "ranks". Rank 0
// copies the lines to "joined" once it has all, or has given up. A rank that finds its word there
// knows that it is in the current folder.
#include "transport/bootstrap/torch_rendezvous.hpp"

#include <algorithm>
#include <sstream>

#include "os/random_word.hpp"
#include "transport/bootstrap/torch_pmi.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr std::string_view kErrorStart = "\nerror ";

/// By rank. A rank that has not come has empty strings.
struct Arrivals {
  std::vector<std::string> machines;
  std::vector<std::string> words;
};

/// A rank's last line counts, since torchrun may have started it again.
Arrivals parse_arrivals(const std::string& lines, int size) {
  Arrivals arrivals{std::vector<std::string>(size), std::vector<std::string>(size)};
  std::istringstream fields(lines);
  std::string machine;
  std::string word;
  for (int rank = 0, of = 0; fields >> rank >> of >> machine >> word;) {
    if (of != size) continue;
    arrivals.machines.at(rank) = machine;
    arrivals.words.at(rank) = word;
  }
  return arrivals;
}

// torchrun connects to the store before it starts a rank, so retrying a failure would not help.
TorchStore connect_to_torchrun(const Rendezvous& rendezvous) try {
  return {rendezvous.host, rendezvous.port};
} catch (const Error& error) {
  fail(ErrorCode::System,
       "cannot use torchrun's store at {}:{} ({}). If the script sets MASTER_ADDR or MASTER_PORT, "
       "leave them to torchrun. Before PyTorch 2.2 the store serves only roundel.torch: upgrade "
       "PyTorch, or start the job with roundelrun",
       rendezvous.host, rendezvous.port, error.what());
}

class TorchRendezvous {
 public:
  TorchRendezvous(const Rendezvous& rendezvous, RendezvousTimeouts times)
      : store_(connect_to_torchrun(rendezvous)),
        rank_(rendezvous.rank),
        size_(rendezvous.size),
        times_(times) {}

  StoreConnection connect(Time peer_timeout) && {
    const std::string published = rank_ == 0 ? wait_for_others() : wait_for_rank_0();
    if (const std::size_t error = published.find(kErrorStart); error != std::string::npos)
      fail(ErrorCode::System, "{}", published.substr(error + kErrorStart.size()));
    const Arrivals arrivals = parse_arrivals(published, size_);
    if (arrivals.words[rank_] != word_)
      fail(ErrorCode::System, "{}", describe_second_process(rank_));
    const auto local_size = std::ranges::count(arrivals.machines, arrivals.machines[rank_]);
    return {serve_pmi_from(std::move(store_), {size_, folder_}, rank_, peer_timeout),
            static_cast<int>(local_size)};
  }

 private:
  void enter(const std::string& folder) {
    store_.enter(folder);
    if (std::exchange(folder_, folder) == folder) return;
    store_.append("ranks", fmt::format("{} {} {} {}\n", rank_, size_, machine_id(), word_));
    deadline_ = Deadline(times_.time_to_answer());
  }

  std::string wait_for_others() {
    store_.set("folder", word_);
    enter(word_);
    std::string lines;
    try {
      for (RendezvousTimer timer(size_, times_);; timer.pause()) {
        lines = store_.get("ranks").value_or("");
        const std::vector<int> absent = absent_from(parse_arrivals(lines, size_));
        if (absent.empty()) break;
        timer.check(absent);
      }
      publish_hosts(parse_arrivals(lines, size_).machines, store_);
    } catch (const Error& error) {
      lines += fmt::format("{}{}", kErrorStart, error.what());
    }
    store_.set("joined", lines);
    return lines;
  }

  [[nodiscard]] std::vector<int> absent_from(const Arrivals& arrivals) const {
    std::vector<int> absent;
    for (int rank = 0; rank < size_; ++rank) {
      if (arrivals.words[rank].empty()) absent.push_back(rank);
    }
    return absent;
  }

  std::string wait_for_rank_0() {
    for (; !deadline_.has_passed(); deadline_.pause()) {
      store_.enter("");
      const std::optional<std::string> folder = store_.get("folder");
      if (!folder) continue;
      enter(*folder);
      std::string published = store_.get("joined").value_or("");
      if (published.find(word_) != std::string::npos) return published;
    }
    fail_without_rank_0(size_, times_.timeout, "torchrun's store has no word from it");
  }

  TorchStore store_;
  int rank_;
  int size_;
  RendezvousTimeouts times_;
  Deadline deadline_{times_.timeout};
  std::string word_ = random_word();
  std::string folder_;
};

}  // namespace

StoreConnection connect_to_torch_store(const Rendezvous& rendezvous, RendezvousTimeouts times,
                                       Time peer_timeout) {
  return TorchRendezvous(rendezvous, times).connect(peer_timeout);
}

}  // namespace roundel::detail
