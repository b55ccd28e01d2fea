"""An unexpected skip fails CI."""

import sys

import pytest

import jobs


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
