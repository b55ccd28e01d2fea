"""An unexpected skip fails CI."""

import re
import sys

import pytest

import jobs
import skips


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip('one rank cannot disagree')", True),
        ("def test(): pytest.skip('its XLA has no FFI')", False),
        ("pytest.importorskip('no_such_package')", False),
    ],
)
def test_only_listed_reasons_pass(tmp_path, source, passes):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    settings = {
        "PYTHONPATH": str(jobs.ROOT / "tests/python"),
        "TEST_STRICT": "1",
        "TEST_OLDEST": "",
    }
    status, output = jobs.run(sys.executable, "-m", "pytest", "-p", "skips", tmp_path, **settings)
    assert (status == 0, "unexpected skip" in output) == (passes, not passes)


def test_the_cpp_tests_skip_only_for_listed_reasons():
    sources = "".join(path.read_text() for path in (jobs.ROOT / "tests/cpp").rglob("*.[ch]pp"))
    reasons = re.findall(r'GTEST_SKIP\(\)(?:\s*<<\s*"([^"]*)")?', sources)
    assert set(reasons) == skips.FOR_ANOTHER_BACK_END
