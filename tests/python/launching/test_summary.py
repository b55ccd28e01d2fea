"""roundelrun --summary."""

import re

import jobs

ROW = re.compile(r"roundelrun: +(\d+) +([\d.]+) +(\d+)% +(\d+)% +(\d+)%(?:  rank (\d+))?$", re.M)
ONE_SLOW_RANK = """
    init()
    for _ in range(3):
        time.sleep(0.3 * (rank() == 1))
        barrier()
"""


def test_the_others_wait_for_a_slow_rank():
    rows = ROW.findall(jobs.succeed(*jobs.bare(3, ONE_SLOW_RANK, "--summary")))
    assert [row[0] for row in rows] == ["0", "1", "2"]
    assert [rows[0][5], rows[2][5]] == ["1", "1"]
    assert float(rows[1][1]) >= 0.9
    assert all(abs(sum(map(int, row[2:5])) - 100) <= 1 for row in rows)
    assert int(rows[1][2]) > max(int(rows[0][2]), int(rows[2][2]))


def test_a_failure_stays_the_last_line():
    status, output = jobs.run(*jobs.bare(2, "init(); barrier(); assert rank()", "--summary"))
    assert status == 1
    assert ROW.search(output)
    assert "rank 0 on host" in output.splitlines()[-1]


def test_a_rank_that_is_killed_has_a_row():
    code = ONE_SLOW_RANK + "    os.kill(os.getpid(), signal.SIGKILL)"
    status, output = jobs.run(*jobs.bare(2, code, "--summary"))
    assert status != 0
    assert [row[0] for row in ROW.findall(output)] == ["0", "1"]


def test_a_job_without_an_engine_says_so():
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 2, "--summary", "true")
    assert "there is no summary" in output


def test_there_is_none_unless_asked_for():
    assert jobs.succeed(*jobs.bare(2, "init()"), ROUNDEL_INTERNAL_SUMMARY="1") == ""
