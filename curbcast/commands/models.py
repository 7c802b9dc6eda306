"""`curbcast models`: lists the model versions with their live accuracy, and changes the active and shadow ones."""

import argparse
from pathlib import Path
from typing import NamedTuple

from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

EXAMPLE = """curbcast models --models trained
  curbcast models shadow trip-eta v3 --models trained
  curbcast models promote trip-eta v3 --models trained"""

_MAX_HOURS = 24


class _Action(NamedTuple):
    usage: str
    description: str
    # The names of the parsed arguments that must be given.
    required_arguments: tuple[str, ...] = ()
    accepts_version: bool = True


_ACTIONS = {
    "list": _Action("list [MODEL]", "show the versions and their live accuracy (the default)", accepts_version=False),
    "shadow": _Action(
        "shadow MODEL VERSION",
        "score a version without publishing its predictions; `off` stops that",
        required_arguments=("model", "version"),
    ),
    "promote": _Action(
        "promote MODEL [VERSION]",
        "make a version, or `fallback`, active unless it is measurably worse; by default the shadow",
        required_arguments=("model",),
    ),
    "rollback": _Action(
        "rollback MODEL", "undo the last promotion", required_arguments=("model",), accepts_version=False
    ),
    "add": _Action(
        "add MODEL FILE --rows FILE",
        "import your own ONNX file, trained on `curbcast train --export-rows`",
        required_arguments=("model", "version", "rows"),
    ),
    "remove": _Action("remove MODEL VERSION", "delete an inactive version", required_arguments=("model", "version")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action_help = "\n".join(f"{action.usage:28}{action.description}" for action in _ACTIONS.values())
    parser.add_argument_group("actions", action_help)
    parser.add_argument("action", metavar="ACTION", nargs="?", default="list", choices=_ACTIONS, help="see below")
    parser.add_argument("model", metavar="MODEL", nargs="?", choices=TASK_SPECS, help=", ".join(TASK_SPECS))
    parser.add_argument("version", metavar="VERSION", nargs="?", help="such as v3, v3-1a2b3c or latest")
    parser.add_argument("--rows", metavar="FILE", help="for add: the exported rows on which the file is validated")
    parser.add_argument("--candidate", action="store_true", help="for add: do not make the version active")
    evidence = parser.add_mutually_exclusive_group()
    evidence.add_argument("--force", action="store_true", help="for promote: even if the version is measurably worse")
    evidence.add_argument(
        "--if-better", action="store_true", help="for promote: only if the version's live error is no higher"
    )
    parser.add_argument(
        "--hours",
        type=int,
        choices=range(_MAX_HOURS + 1),
        default=_MAX_HOURS,
        metavar="N",
        help=f"for list: the number of earlier hours to include, 0 to {_MAX_HOURS}",
    )
    parser.add_argument("--json", action="store_true", help="for list: print JSON")


def run(args: argparse.Namespace, settings: Settings) -> int:
    action = _ACTIONS[args.action]
    lacks_argument = any(getattr(args, name) is None for name in action.required_arguments)
    if lacks_argument or (args.version is not None and not action.accepts_version):
        raise CurbcastError(f"usage: curbcast models {action.usage}")
    if args.action == "list":
        from curbcast.terminal.model_status import print_model_status

        print_model_status(settings, [args.model] if args.model else list(TASK_SPECS), args.hours, args.json)
    elif args.action == "add":
        _add_custom_model(args, settings)
    elif args.action == "promote":
        from curbcast.operations.promotion import promote_unless_worse

        outcome = promote_unless_worse(settings, args.model, args.version, args.force, args.if_better)
        print(outcome.message)
        return outcome.exit_status
    else:
        print(_apply_rollout_action(args, settings))
    return 0


def _add_custom_model(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.models.runtime.repository import ModelRepository
    from curbcast.offline.custom_model import import_custom_model
    from curbcast.offline.release import release_model_version
    from curbcast.schemas.storage import open_directory
    from curbcast.terminal.release_summary import print_release

    if settings.models is None:
        raise CurbcastError("set the model directory with --models")
    # For `add`, the third positional argument is the ONNX file.
    onnx_path = Path(args.version)
    model = import_custom_model(args.model, onnx_path, Path(args.rows))
    ModelRepository(open_directory(settings.models), args.model).check_writable()
    print_release(release_model_version(*model, settings, args.candidate), settings)


def _apply_rollout_action(args: argparse.Namespace, settings: Settings) -> str:
    from curbcast.models.runtime.rollout import ModelRollout

    rollout = ModelRollout(settings, args.model)
    match args.action:
        case "shadow":
            return rollout.set_shadow_version(args.version)
        case "remove":
            return rollout.remove_version(args.version)
        case _:
            return rollout.roll_back_promotion()
