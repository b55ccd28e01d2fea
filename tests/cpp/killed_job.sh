#!/usr/bin/env bash
# usage: killed_job.sh COMMAND...
# Shared memory must be private to the user, have no name, and be gone after kill -9.
set -uo pipefail

files() { find /dev/shm -mindepth 1 -user "$(id -u)" | sort; }
before=$(files)
# The status says nothing: MPICH 4.2's mpiexec often gives 0 when all ranks are killed at once.
output=$("$@" 2>&1)
[[ $output != *"not killed"* ]] || { echo "$output" && exit 1; }

# Two ranks, each with its slots and its arena.
[[ $(grep -c '^mode 600 links 0$' <<<"$output") == 4 ]] || { echo "$output" && exit 1; }
left=$(comm -13 <(echo "$before") <(files))
[[ -z $left ]] || { echo "left behind: $left" && exit 1; }
