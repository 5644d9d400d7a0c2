"""``python -m fastflow COMMAND``."""

import argparse
import importlib
import sys

COMMANDS = {
    "demo": "fit the handwritten digits, sample a known density and save a picture",
    "check": "say which backend this machine gets, and compare its kernels with the formula",
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastflow")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    args, rest = parser.parse_known_args(argv)
    return importlib.import_module(f"fastflow.commands.{args.command}").main(rest)


if __name__ == "__main__":
    sys.exit(main())
