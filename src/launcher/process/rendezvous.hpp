// MASTER_ADDR and MASTER_PORT, at which PyTorch's ranks find each other. Only rank 0's host knows
// its addresses and its free ports, so it chooses them. If that is not the launcher's host, the
// choice comes back over ssh into a file, for which the ranks of the other hosts wait.
#pragma once

#include <string>
#include <string_view>

#include "launcher/process/job_spec.hpp"

namespace roundel::launcher {

/// Whether mpiexec will start this host's ranks on this machine.
bool is_this_machine(const std::string& host);

/// This host's IPv4 address on one of those interfaces, or empty.
std::string own_address_among(const Words& interfaces);

/// For rank 0's host, if ssh has led there: its address for the other hosts, or empty.
std::string own_address_after_ssh(const JobSpec& spec);

/// For rank 0's host: fills in what the user has not chosen. `address` is where other hosts reach
/// this one, or empty. While the returned socket is open, the system gives its port to nobody else,
/// but a server that asks for it by number can have it.
Descriptor choose_rendezvous(JobSpec& spec, const std::string& address);

std::string encode_rendezvous(const JobSpec& spec);

/// On the launcher's host: writes what encode_rendezvous() has returned into the file.
void share_rendezvous(const JobSpec& spec, std::string_view encoded);

/// On the launcher's host: fills in the choice from the file. Returns false until there is one.
bool learn_rendezvous(JobSpec& spec);

}  // namespace roundel::launcher
