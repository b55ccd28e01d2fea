"""Tools for checkpoints of sharded tables."""

import argparse
import sys

from roundel.sparse._export import apply_deltas, export


def main() -> None:
    parser = argparse.ArgumentParser("python -m roundel.sparse", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "write a whole table, or what has changed in it, as one safetensors file"
    command = commands.add_parser("export", help=summary, description=summary)
    command.add_argument("checkpoint", help="the checkpoint's folder")
    command.add_argument("table", help="the table's name in the checkpoint")
    command.add_argument("file", help="the file to write")
    command.add_argument(
        "--since", nargs="+", metavar="EARLIER", help="write a delta to this export and its deltas"
    )
    summary = "bring an export up to date"
    command = commands.add_parser("apply", help=summary, description=summary)
    command.add_argument("file", help="the export, which is replaced")
    command.add_argument("deltas", nargs="+", help="its deltas, oldest first")
    given = parser.parse_args()
    try:
        if given.command == "export":
            export(given.checkpoint, given.table, given.file, given.since)
        else:
            apply_deltas(given.file, given.deltas)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
