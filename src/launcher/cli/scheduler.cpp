#include "launcher/cli/scheduler.hpp"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <sstream>

#include <fmt/ranges.h>

#include "launcher/cli/hosts.hpp"
#include "launcher/cli/parse.hpp"
#include "os/slurm.hpp"
#include "status/parent_rank.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::refuse;

constexpr const char* kNodes = "SLURM_JOB_NODELIST";
constexpr const char* kTasks = "SLURM_TASKS_PER_NODE";
constexpr const char* kGpusPerNode = "SLURM_GPUS_PER_NODE";
constexpr const char* kGpusHere = "SLURM_GPUS_ON_NODE";

bool is_set(const char* name) { return !variable(name).empty(); }

bool is_in_a_rank() {
  const auto names = {"ROUNDEL_RANK",
                      "HOROVOD_RANK",
                      "LOCAL_RANK",
                      "PMI_RANK",
                      "PMIX_RANK",
                      "OMPI_COMM_WORLD_RANK",
                      detail::kParentRankVariable};
  return std::ranges::any_of(names, is_set);
}

bool is_in_an_srun_step() {
  // Slurm reserves step ids from this one up for special steps, such as the shell of salloc.
  constexpr std::uint32_t kFirstSpecialStep = 0xfffffff0;
  return parse_number<std::uint32_t>(variable("SLURM_STEP_ID")).value_or(kFirstSpecialStep) <
         kFirstSpecialStep;
}

/// Names the variable in the errors of `parse`.
auto parse_variable(const char* name, const auto& parse) {
  try {
    return parse(variable(name));
  } catch (const Error& error) {
    refuse("{}: {}. To choose the hosts yourself, give -H or --hostfile", name, error.what());
  }
}

/// Reads "4", "a100:4" or "a100:2,v100:2".
int count_gpus(const std::string& list) {
  int count = 0;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::string number = entry.substr(entry.rfind(':') + 1);
    if (number != "0") count += parse_count("the number of GPUs", number, kMaxRanks);
    count = std::min(count, kMaxRanks);
  }
  return count;
}

struct Slots {
  std::vector<int> per_node;
  const char* variable;
};

std::optional<Slots> slots_for_gpus(std::size_t nodes) {
  const bool is_per_node = is_set(kGpusPerNode);
  const char* const name = is_per_node ? kGpusPerNode : kGpusHere;
  const int gpus = parse_variable(name, count_gpus);
  // --gpus gives the total for all nodes, which may not be split evenly among them.
  const auto total = static_cast<std::size_t>(parse_variable("SLURM_GPUS", count_gpus));
  if (gpus == 0 || (!is_per_node && total != 0 && total != gpus * nodes)) return std::nullopt;
  return Slots{std::vector(nodes, gpus), name};
}

/// Slots are Slurm's tasks if the job asked for enough of them, or else its GPUs if it has any.
Slots slots_in_allocation(std::size_t nodes, int ranks) {
  Slots tasks{parse_variable(kTasks, detail::expand_slurm_counts), kTasks};
  if (tasks.per_node.size() != nodes) {
    refuse("{} has {} nodes, and {} has {}: give -H or --hostfile", kNodes, nodes, kTasks,
           tasks.per_node.size());
  }
  const bool has_asked = is_set("SLURM_NTASKS") || is_set("SLURM_NTASKS_PER_NODE");
  if (has_asked && std::reduce(tasks.per_node.begin(), tasks.per_node.end(), 0L) >= ranks)
    return tasks;
  return slots_for_gpus(nodes).value_or(tasks);
}

FoundHosts hosts_of_allocation(int ranks) {
  const Words nodes = parse_variable(kNodes, detail::expand_slurm_hosts);
  // One node takes any number of ranks, as this machine does without a scheduler.
  const Slots slots =
      nodes.size() == 1 ? Slots{{ranks}, "-np"} : slots_in_allocation(nodes.size(), ranks);
  const bool stays_here = nodes == Words{variable("SLURMD_NODENAME")};
  Words entries;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    if (slots.per_node[index] == 0) continue;
    entries.push_back(
        fmt::format("{}:{}", stays_here ? "localhost" : nodes[index], slots.per_node[index]));
  }
  return {parse_host_list(fmt::to_string(fmt::join(entries, ",")), kNodes),
          fmt::format("Slurm's allocation ({}, with slots from {})", kNodes, slots.variable)};
}

FoundHosts offered_hosts(int ranks) {
  const std::vector<HostInfo> here{{"localhost", ranks}};
  // The other hosts belong to the outer job's other ranks, or to other tasks and steps.
  if (is_in_a_rank()) return {here, "this machine, since this is a rank of another job"};
  if (is_in_an_srun_step()) return {here, "this machine, since this is a task of srun"};
  for (const char* name :
       {"HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "OMPI_MCA_orte_default_hostfile"}) {
    if (!is_set(name)) continue;
    return {parse_variable(name, read_hostfile), fmt::format("{} ({})", variable(name), name)};
  }
  return is_set(kNodes) ? hosts_of_allocation(ranks) : FoundHosts{here, "this machine"};
}

}  // namespace

FoundHosts find_hosts(int ranks) {
  FoundHosts found = offered_hosts(ranks);
  if (const int slots = slots_of(found.hosts); slots < ranks) {
    refuse(
        "too few slots: -np is {}, and there are {} in {}. Ask the scheduler for more, or give -H "
        "or --hostfile",
        ranks, slots, found.source);
  }
  return found;
}

bool is_schedulers_gpu_list(std::string_view name, const std::string& value) {
  if (name != "CUDA_VISIBLE_DEVICES" && name != "ROCR_VISIBLE_DEVICES" &&
      name != "GPU_DEVICE_ORDINAL") {
    return false;
  }
  const std::string granted =
      variable(is_set("SLURM_STEP_GPUS") ? "SLURM_STEP_GPUS" : "SLURM_JOB_GPUS");
  if (granted.empty()) return false;
  // Where Slurm hides the node's other GPUs, it numbers the job's from 0.
  std::vector<int> renumbered(std::ranges::count(granted, ',') + 1);
  std::iota(renumbered.begin(), renumbered.end(), 0);
  return value == granted || value == fmt::to_string(fmt::join(renumbered, ",")) ||
         value.starts_with("GPU-") || value.starts_with("MIG-");
}

}  // namespace roundel::launcher
