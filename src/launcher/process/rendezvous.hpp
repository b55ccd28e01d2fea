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

/// For rank 0's host, if it was reached over ssh: the address at which other hosts can reach it, or
/// empty.
std::string own_address_after_ssh(const JobSpec& spec);

/// On rank 0's host, chooses the address and port unless the user has. `address` is where other
/// hosts reach this one, or empty. The returned socket reserves the port: the system does not hand
/// it out, but a server can still bind to it by number.
Descriptor choose_rendezvous(JobSpec& spec, const std::string& address);

std::string encode_rendezvous(const JobSpec& spec);

/// On the launcher's host: writes what encode_rendezvous() has returned into the file.
void share_rendezvous(const JobSpec& spec, std::string_view encoded);

/// On the launcher's host: fills in the choice from the file. Returns false until there is one.
bool learn_rendezvous(JobSpec& spec);

}  // namespace roundel::launcher
