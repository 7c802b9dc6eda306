"""The `curbcast` command: dispatches to a module of `commands`, and prints errors as short messages."""

import argparse
import io
import os
import sys
from importlib import import_module

from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.settings import add_settings_options, load_settings

COMMANDS = {
    "demo": "run a simulated city with its own broker, Redis, worker and dashboard",
    "worker": "run one worker; start more to scale",
    "publish": "send history tables to Kafka",
    "tail": "print a topic's records as they arrive",
    "watch": "show the live state in the terminal",
    "dashboard": "serve the live map and its read-only API",
    "features": "check a features file, and list each model's features with their sources",
    "train": "train a model on history tables",
    "backtest": "run the engine on history tables, and report its accuracy",
    "skew": "recompute logged predictions from history, and report each feature's mismatch",
    "models": "list, shadow, promote and roll back model versions",
    "simulate": "write or publish a simulated city",
    "mapping": "propose a mapping for a sample, or preview one",
    "seed": "load history into the live state, without predictions",
    "export": "write the input topics as history tables",
    "doctor": "check the servers, topics, records and models, read-only",
    "dead-letters": "list or replay rejected records",
    "recover": "resume after a topic was recreated, gained partitions or lost unread records",
    "erase": "remove a courier's positions and history",
}
# 128 + SIGINT, as shells report it.
_INTERRUPTED_EXIT_STATUS = 130
# OpenMP, then the BLAS builds that numpy may link: OpenBLAS, MKL, BLIS and Apple's Accelerate.
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def limit_numeric_threads() -> None:
    """Default each unset thread count to the user's `OMP_NUM_THREADS`, or to 1. Child processes inherit the values.

    Idle pool threads busy-wait on cores that other processes need. The libraries read these variables when they are
    loaded, so this must run before numpy is imported.
    """
    default_count = os.environ.get("OMP_NUM_THREADS") or "1"
    for variable in THREAD_COUNT_VARIABLES:
        os.environ[variable] = os.environ.get(variable) or default_count


def build_parser(selected_command: str | None) -> argparse.ArgumentParser:
    """Build the parser. Only the module of `selected_command` is imported, which keeps `--help` fast."""
    parser = argparse.ArgumentParser(
        prog="curbcast",
        description="Real-time features and predictions for delivery and ride fleets.",
        epilog="example: curbcast demo --seconds 30",
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"curbcast {name} [arguments] [settings]",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name == selected_command:
            module = import_module(f"curbcast.commands.{name.replace('-', '_')}")
            module.add_arguments(subparser)
            add_settings_options(subparser)
            subparser.epilog = f"example:\n  {module.EXAMPLE}"
            subparser.set_defaults(run=module.run, options_only=getattr(module, "OPTIONS_ONLY", False))
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    command_name = argv[0] if argv else None
    if command_name != "train":
        limit_numeric_threads()
    args = build_parser(command_name).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = args.run(args, load_settings(vars(args), options_only=args.options_only))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED_EXIT_STATUS
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CurbcastError, OSError) as error:
        message = "\n".join(map(escape_control_characters, str(error).split("\n")))
        print(f"curbcast {args.command}: {message}", file=sys.stderr)
        return 1
    return exit_status or 0
