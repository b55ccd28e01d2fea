"""Runs a script so that its `import horovod...` lines give Roundel.

usage: python -m roundel.as_horovod SCRIPT [ARGUMENT ...]
       python -m roundel.as_horovod -m MODULE [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

__all__: list[str] = []


def _main(arguments: list[str]) -> NoReturn:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    # A fresh interpreter runs the script as usual, and its child processes get the alias too.
    path = [str(Path(__file__).with_name("_aliases")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    own_words = len(arguments) + (2 if sys.orig_argv[-len(arguments) - 2] == "-m" else 1)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:-own_words], *arguments])


if __name__ == "__main__":
    _main(sys.argv[1:])
