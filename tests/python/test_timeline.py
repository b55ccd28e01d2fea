import collections
import json
from typing import NamedTuple

import pytest

import jobs


class Span(NamedTuple):
    process: str
    thread: str
    name: str
    begin: float
    end: float | None
    args: dict


def read(path):
    """Also checks that spans nest, and that time runs forwards in each thread."""
    events = json.loads(path.read_text(encoding="utf-8"))
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {
        (e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"
    }
    # Perfetto drops the spans of a thread whose number another process has too.
    assert len({tid for _, tid in threads}) == len(threads)
    stacks, spans = collections.defaultdict(list), []
    for event in events:
        key = event["pid"], event["tid"]
        if event["ph"] == "B":
            span = Span(
                processes[key[0]], threads[key], event["name"], event["ts"], None, event["args"]
            )
            stacks[key].append(span)
        elif event["ph"] == "E":
            span = stacks[key].pop()
            assert span.name == event["name"]
            assert span.begin <= event["ts"]
            spans.append(span._replace(end=event["ts"], args=span.args | event.get("args", {})))
    return spans + [span for stack in stacks.values() for span in stack]


def test_it_covers_all_ranks_and_shows_who_was_late(tmp_path):
    path = tmp_path / 'a "time line".json'
    name = 'q"\\\n</script>ü\x01'
    code = f"init(); barrier(); rank() == 2 and time.sleep(1); barrier({name!r}); barrier()"
    jobs.succeed(*jobs.bare_on_two_hosts(code), HOROVOD_TIMELINE=str(path))
    spans = read(path)
    assert all(span.end is not None for span in spans)
    rows = [span for span in spans if span.process == f"barrier.{name}"]
    negotiations = {span.thread: span for span in rows if span.name == "NEGOTIATE_BARRIER"}
    assert sorted(span.thread for span in rows if span.name == "BARRIER") == [
        "rank 0",
        "rank 1",
        "rank 2",
    ]
    assert [span.args["last_rank"] for span in negotiations.values()] == [2, 2, 2]
    assert negotiations["rank 2"].begin > negotiations["rank 0"].begin + 500_000
    long_waits = [s for s in spans if s.process == "all ranks" and s.end - s.begin > 500_000]
    assert sorted((s.thread, s.name) for s in long_waits) == [
        ("rank 0", "waiting for rank 2"),
        ("rank 1", "waiting for rank 2"),
    ]
    assert sum(span.process == "barrier.noname" and span.name == "BARRIER" for span in spans) == 6


@pytest.mark.parametrize("victim", [0, 1])
def test_it_is_readable_after_a_kill_and_shows_what_was_pending(tmp_path, victim):
    path = tmp_path / "timeline.json"
    code = f"""
        init(); barrier("done")
        if rank() != {victim}:
            barrier("never")
        while "never" not in open({str(path)!r}).read():
            time.sleep(0.05)
        signal.raise_signal(signal.SIGKILL)
    """
    jobs.run(*jobs.bare(2, code), ROUNDEL_TIMELINE=str(path))
    assert [(s.process, s.thread) for s in read(path) if s.end is None] == [
        ("barrier.never", f"rank {1 - victim}")
    ]


def test_it_starts_and_stops_at_run_time_and_records_failures(tmp_path):
    code = f"""
        import shutil
        init(); barrier("before")
        start_timeline({str(tmp_path / "first")!r})
        barrier("during")
        stop_timeline()
        rank() == 0 and shutil.copy({str(tmp_path / "first")!r}, {str(tmp_path / "copy")!r})
        barrier("between")
        start_timeline({str(tmp_path / "second")!r})
        try:
            _native.maxima([0] * (1 + rank()), "odd", None)
        except RuntimeError:
            barrier()
    """
    jobs.succeed(*jobs.bare(2, code))
    ran = [
        (s.process, s.thread)
        for s in read(tmp_path / "copy")
        if s.name == "BARRIER" and s.process != "all ranks"
    ]
    assert sorted(ran) == [("barrier.during", "rank 0"), ("barrier.during", "rank 1")]
    errors = [s.args["error"] for s in read(tmp_path / "second") if s.process == "allreduce.odd"]
    assert ["Mismatched" in error for error in errors] == [True, True]


def test_a_full_disk_ends_the_timeline_and_not_the_job(tmp_path):
    path = tmp_path / "timeline.json"
    code = f"""
        import resource
        init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        start_timeline({str(path)!r})
        for _ in range(2000):
            barrier()
        stop_timeline()
    """
    assert "File too large; it ends here" in jobs.succeed(*jobs.bare(2, code))
    assert json.loads(path.read_text())


def test_a_path_that_cannot_be_written_ends_the_job_at_the_start():
    status, output = jobs.run(*jobs.bare(2, "init(); barrier()"), ROUNDEL_TIMELINE="/no/such/file")
    assert status != 0
    assert "cannot write the timeline to '/no/such/file': No such file" in output
