#include "common/request.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include <boost/json.hpp>

namespace roundel::plugin {

namespace json = boost::json;
using detail::kCollectiveNames;

Request Request::parse(std::string_view text) {
  const json::value document = json::parse(text);
  const auto read = [&]<class T>(std::string_view key, T& field) {
    const json::value* const value = document.as_object().if_contains(key);
    if (value != nullptr) field = json::value_to<T>(*value);
  };
  // Boost's parser may round a number's last digit, so scales travel as their bits.
  const auto read_bits = [&](std::string_view key, double& field) {
    auto bits = std::bit_cast<std::int64_t>(field);
    read(key, bits);
    field = std::bit_cast<double>(bits);
  };

  std::string kind;
  read("kind", kind);
  const auto* const found = std::ranges::find(kCollectiveNames, kind);
  if (found == kCollectiveNames.end())
    throw std::invalid_argument("'" + kind + "' is not a collective");
  Request request{static_cast<Collective>(found - kCollectiveNames.begin())};
  read("name", request.name);
  read("ranks", request.ranks);
  read("op", request.op);
  read_bits("prescale", request.prescale);
  read_bits("postscale", request.postscale);
  read("compression", request.compression);
  read("root", request.root);
  read("by_node", request.by_node);
  read("takes_turns", request.takes_turns);
  read("yields", request.yields);
  read("advice", request.advice);
  read("splits", request.splits);
  read("received_splits", request.received_splits);
  read("advice_on_rows", request.advice_on_rows);
  if (request.name.find('\0') != std::string::npos) {
    throw std::invalid_argument("a name contains a NUL character");
  }
  return request;
}

roundel_status Request::submit(std::span<const roundel_tensor> inputs,
                               std::span<const roundel_tensor> outputs,
                               std::span<const std::int64_t> sent_splits, void* stream,
                               const roundel_allocator* allocator, roundel_work** work) const {
  if (!outputs.empty() && outputs.size() != inputs.size())
    throw std::invalid_argument("a collective needs an output for each input");
  roundel_options options = ROUNDEL_OPTIONS_INIT;
  options.name = name.c_str();
  options.prescale = prescale;
  options.postscale = postscale;
  options.op = op;
  options.root = root;
  options.ranks = ranks.data();
  options.rank_count = static_cast<std::int32_t>(ranks.size());
  options.compression = compression;
  options.splits = sent_splits.data();
  options.split_count = static_cast<std::int32_t>(sent_splits.size());
  options.stream = stream;
  options.allocator = allocator;

  const roundel_tensor* const from = inputs.data();
  const roundel_tensor* const to = outputs.empty() ? nullptr : outputs.data();
  const auto count = static_cast<std::int32_t>(inputs.size());
  switch (kind) {
    case Collective::Allreduce: return roundel_grouped_allreduce(from, to, count, &options, work);
    case Collective::Broadcast: return roundel_grouped_broadcast(from, to, count, &options, work);
    case Collective::Allgather: return roundel_grouped_allgather(from, to, count, &options, work);
    case Collective::Reducescatter:
      return roundel_grouped_reducescatter(from, to, count, &options, work);
    case Collective::Alltoall: return roundel_alltoall(from, to, &options, work);
    case Collective::Join: return roundel_join(work);
    case Collective::Barrier: return roundel_barrier(&options, work);
    case Collective::Exit: break;
  }
  throw std::invalid_argument("only the engine submits an exit");
}

}  // namespace roundel::plugin
