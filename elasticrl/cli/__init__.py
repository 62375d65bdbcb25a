"""The command line: parse, then call.

Each command is a registered module with `add_arguments(parser)` and `run(args)`, and perhaps
`EXAMPLES` for its help. It imports what is heavy inside `run`, so that `--help` answers at once.
"""

import argparse
import contextlib
import importlib
import io
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from elasticrl import __version__, registry
from elasticrl.errors import RunError, UserError, suggestion


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in (commands := registry.names("commands")):
        return run_command(name, f"elasticrl {name}", rest)
    if name in ("-h", "--help", "--version"):
        print(f"elasticrl {__version__}" if name == "--version" else _overview())
        return 0
    _complain(f"There is no command '{name}'.{suggestion(name, commands)} See `elasticrl --help`.")
    return UserError.exit_status


def command_named(name: str) -> Any:
    """`peer` is what `python -m elasticrl.experiment` runs."""
    if name == "peer":
        return importlib.import_module("elasticrl.cli.peer")
    return registry.load("commands", name)


def run_command(name: str, prog: str, argv: Sequence[str]) -> int:
    # Otherwise torch prints a C++ stack trace whenever another peer's store goes away.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # many environments import it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's locale may be plain ASCII
    command = command_named(name)
    parser = Parser(
        prog,
        description=command.__doc__,
        epilog=getattr(command, "EXAMPLES", None),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    words = [word for word in argv if word not in ("-h", "--help")]
    if hasattr(command, "print_settings") and 0 < len(words) < len(argv):
        parser.print_help()
        return exit_status_of(lambda: command.print_settings(_parse(parser, words)))
    return exit_status_of(lambda: command.run(_parse(parser, argv)))


def exit_status_of(action: Callable[[], int]) -> int:
    """Turns the errors that are meant for users into one line."""
    try:
        return action()
    except RunError as error:
        _complain(str(error))
        return error.exit_status
    except BrokenPipeError:
        if not _has_lost_its_reader():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails
        return 0
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return 1


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Settings may stand on both sides of an option, which argparse alone refuses."""
    args, rest = parser.parse_known_args(argv)
    if hasattr(args, "passed_through"):
        args.passed_through = rest
    elif hasattr(args, "overrides") and not any(word.startswith("-") for word in rest):
        args.overrides += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _has_lost_its_reader() -> bool:
    """Whether standard output is a pipe that was closed, as by `| head`."""
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR)
    return bool(poller.poll(0))


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"elasticrl: {message}", file=sys.stderr, flush=True)


def _overview() -> str:
    summaries = {name: command_named(name).__doc__ or "\n" for name in registry.names("commands")}
    commands = "".join(f"  {name:<9}{text.splitlines()[0]}\n" for name, text in summaries.items())
    return (
        f"usage: elasticrl COMMAND [--help] ...\n\n{commands}\n"
        "One peer of a group is: python -m elasticrl.experiment connect=HOST:PORT [key=value ...]\n"
        "\nexample:\n  elasticrl train --config-name cartpole"
    )
