"""Tools for checkpoints of sharded tables."""

import argparse
import sys

from roundel.sparse._export import export


def main() -> None:
    parser = argparse.ArgumentParser("python -m roundel.sparse", description=__doc__)
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "export",
        help="write a whole table as one safetensors file",
        description=(export.__doc__ or "").partition("\n")[0],
    )
    command.add_argument("checkpoint", help="the checkpoint's folder")
    command.add_argument("table", help="the table's name in the checkpoint")
    command.add_argument("file", help="the file to write")
    arguments = parser.parse_args()
    try:
        export(arguments.checkpoint, arguments.table, arguments.file)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
