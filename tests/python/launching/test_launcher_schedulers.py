"""Where roundelrun finds its hosts if the command line names none."""

import re

import pytest

import jobs

# Loopback addresses as names, so that no name server is asked.
ALLOCATION = {"SLURM_JOB_NODELIST": "127.0.0.[2-3,7]", "SLURM_TASKS_PER_NODE": "2(x2),1"}
ONE_NODE = {"SLURM_JOB_NODELIST": "127.0.0.2", "SLURM_TASKS_PER_NODE": "1"}
ONE_TASK_EACH = {"SLURM_TASKS_PER_NODE": "1(x3)", "SLURM_NTASKS": "3"}
BY_TASKS = "0 to 1: 127.0.0.2; 2 to 3: 127.0.0.3; 4: 127.0.0.7"
BY_GPUS = "0 to 3: 127.0.0.2; 4: 127.0.0.3"
HERE = "0 to 4: localhost"


def plan(*flags, **variables):
    output = jobs.succeed(jobs.ROUNDELRUN, "--dry-run", "-np", 5, *flags, "true", **variables)
    places = "; ".join(re.findall("^ranks? (.*)", output, re.MULTILINE))
    return places, re.search("^hosts from: (.*)", output, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("variables", "places", "source"),
    [
        ({}, BY_TASKS, "SLURM_JOB_NODELIST, with slots from SLURM_TASKS_PER_NODE"),
        ({"SLURM_NTASKS": "5", "SLURM_GPUS_PER_NODE": "4"}, BY_TASKS, "SLURM_TASKS_PER_NODE"),
        ({"SLURM_GPUS_PER_NODE": "a100:3,v100:1"}, BY_GPUS, "SLURM_GPUS_PER_NODE"),
        (ONE_TASK_EACH | {"SLURM_GPUS_ON_NODE": "4"}, BY_GPUS, "SLURM_GPUS_ON_NODE"),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_GPUS": "6"}, BY_TASKS, "SLURM_TASKS_PER_NODE"),
        (ONE_NODE | {"SLURMD_NODENAME": "127.0.0.2"}, HERE, "Slurm"),
        (ONE_NODE, "0 to 4: 127.0.0.2", "Slurm"),
        ({"SLURM_STEP_ID": "4294967290"}, BY_TASKS, "Slurm"),  # The shell of salloc.
        ({"SLURM_STEP_ID": "0"}, HERE, "a task of srun"),
        ({"ROUNDEL_RANK": "0"}, HERE, "a rank of another job"),
        ({"LOCAL_RANK": "1"}, HERE, "a rank of another job"),
        ({"SLURM_JOB_NODELIST": ""}, HERE, "this machine"),
    ],
)
def test_under_slurm(variables, places, source):
    got_places, got_source = plan(**ALLOCATION | variables)
    assert got_places == places
    assert source in got_source


def test_the_command_line_beats_the_scheduler():
    assert plan("-H", "localhost:5", SLURM_JOB_NODELIST="[") == (HERE, "--hosts")


@pytest.mark.parametrize(
    "name", ["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "OMPI_MCA_orte_default_hostfile"]
)
def test_under_kubeflow(tmp_path, name):
    path = tmp_path / "hostfile"
    path.write_text("127.0.0.2 slots=4\n127.0.0.3:4\n")
    assert plan(**{name: str(path)}) == (BY_GPUS, f"{path} ({name})")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (ONE_TASK_EACH, "-np is 5, and there are 3 in Slurm's allocation"),
        ({"SLURM_JOB_NODELIST": "n[1-"}, "SLURM_JOB_NODELIST: 'n[1-' is not a Slurm list"),
        ({"SLURM_JOB_NODELIST": "-o[1-3]"}, "SLURM_JOB_NODELIST: '-o1' is not a host name"),
        ({"SLURM_TASKS_PER_NODE": "4,4"}, "has 3 nodes, and SLURM_TASKS_PER_NODE has 2"),
        ({"SLURM_GPUS_PER_NODE": "many"}, "SLURM_GPUS_PER_NODE: the number of GPUs must be"),
        ({"HYDRA_HOST_FILE": "/no/file"}, "HYDRA_HOST_FILE: the hostfile: cannot open '/no/file'"),
    ],
)
def test_a_bad_variable_is_named(variables, message):
    status, output = jobs.run(
        jobs.ROUNDELRUN, "--dry-run", "-np", 5, "true", **ALLOCATION | variables
    )
    assert status == 2
    assert message in output
