"""The command line.

Each command is a module here with `add_arguments(parser)` and `run(args) -> int`. The first line of its docstring is
its help, and it imports torch or jax only inside `run`.
"""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from equishard import __version__
from equishard.errors import EquishardError

__all__ = ["main"]

COMMANDS = ("train", "verify", "plan", "export", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EquishardError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments, with the command's function as `run`. Only the command that `argv` names is imported."""
    parser = _Parser(prog="equishard", description="Sharded training under one plan.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"equishard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user error prints one message, no traceback, and returns 2.

    Args:
        argv: the arguments after the program's name. Defaults to `sys.argv[1:]`.
    """
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        return args.run(args)
    except EquishardError as error:
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            print(f"equishard: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("equishard: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
