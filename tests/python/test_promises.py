"""Exported names stay, and what cannot be loaded says what to do."""

import sys
from pathlib import Path

import pytest

import jobs
import public_names
import roundel

PACKAGE = Path(roundel.__file__).parent


@pytest.mark.parametrize("module", ["roundel", "roundel.common.exceptions"])
def test_public_names(module):
    public_names.check(module)


@pytest.mark.parametrize("command", ["roundelrun", "roundel-bench"])
def test_flags(command):
    words = jobs.succeed(PACKAGE / "bin" / command, "--help").replace(",", " ").split()
    public_names.check_lines(command, {word for word in words if word.startswith("--")})


def test_every_public_module_is_recorded():
    parts = [path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")]
    names = {".".join(path.parts).removesuffix(".__init__") for path in parts}
    public = {name for name in names if "._" not in name} - {"roundel.as_horovod", "roundel.common"}
    assert public == {path.stem for path in public_names.RECORDS.glob("roundel.*")}


@pytest.mark.parametrize(
    ("name", "version", "oldest"),
    [
        ("torch", "2.0.1+cpu", "2.1"),
        ("tensorflow", "2.9.0rc1", "2.15"),
        ("jax", "0.4.30", "0.6"),
        ("keras", "2.13.1", "2.15"),
    ],
)
def test_an_old_framework_gets_the_remedy(tmp_path, name, version, oldest):
    (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
    _, output = jobs.run(sys.executable, "-c", f"import roundel.{name}", PYTHONPATH=str(tmp_path))
    assert f"cannot use {name} {version}: pip install --upgrade '{name}>={oldest}'" in output


def test_a_missing_framework_gets_the_remedy():
    _, output = jobs.run(sys.executable, "-c", "import roundel.tensorflow")
    assert "roundel.tensorflow needs tensorflow: pip install" in output
    _, output = jobs.run(sys.executable, "-c", "import roundel.keras", KERAS_BACKEND="tensorflow")
    assert "or set KERAS_BACKEND to" in output
