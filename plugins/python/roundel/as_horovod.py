"""Runs a script so that its `import horovod...` lines give Roundel.

usage: python -m roundel.as_horovod SCRIPT [ARGUMENT ...]
       python -m roundel.as_horovod -m MODULE [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

__all__: list[str] = []


def _flags_of_python(arguments: list[str]) -> list[str]:
    """Returns the interpreter's own flags, without `-m roundel.as_horovod`.

    The `-m` may be joined to other flags, as in `-um`, and to the module's name.
    """
    *flags, last = sys.orig_argv[1 : -len(arguments)]
    if last == "roundel.as_horovod":
        last = flags.pop()
    joined = last.partition("m")[0]
    return [*flags, joined] if joined.startswith("-") and joined != "-" else flags


def _main(arguments: list[str]) -> NoReturn:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    # A fresh interpreter runs the script as usual, and its child processes get the alias too.
    path = [str(Path(__file__).with_name("_aliases")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    os.execv(sys.executable, [sys.executable, *_flags_of_python(arguments), *arguments])


if __name__ == "__main__":
    _main(sys.argv[1:])
