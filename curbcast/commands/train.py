"""`curbcast train`: trains a new version of one model on history tables."""

import argparse
from typing import get_args

import msgspec
from msgspec.structs import FieldInfo

from curbcast.commands._table_options import add_table_options, get_table_arguments
from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.settings import Settings, format_option_name

EXAMPLE = "curbcast train pickup-eta --orders orders.parquet --pings 'pings/*.parquet' --models trained"

# Keeps the models' options apart from the settings and the other arguments in the parsed namespace.
_MODEL_OPTION_PREFIX = "option_"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", choices=TASK_SPECS, help=", ".join(TASK_SPECS))
    parser.add_argument("--until", metavar="TIME", help="ignore data from this time on")
    parser.add_argument("--variant", metavar="NAME", help="the architecture; each model's are listed below")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed; equal seeds give equal models")
    parser.add_argument("--candidate", action="store_true", help="save the model, but do not make it active")
    parser.add_argument(
        "--export-rows",
        metavar="FILE",
        help="instead of training, write an ETA model's training rows to this Parquet file",
    )
    add_table_options(parser)
    _add_model_options(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of the models' `Options`. One that only one model has goes in that model's group."""
    groups = {}
    # By option name, then by model name.
    option_fields: dict[str, dict[str, FieldInfo]] = {}
    for model, spec in TASK_SPECS.items():
        options_module = spec.import_options()
        variants = "".join(f"\n  {name}: {description}" for name, description in options_module.VARIANTS.items())
        groups[model] = parser.add_argument_group(model, f"variants, the default first:{variants}")
        for field in msgspec.structs.fields(options_module.Options):
            option_fields.setdefault(field.name, {})[model] = field
    for name, fields_by_model in option_fields.items():
        first_model, first_field = next(iter(fields_by_model.items()))
        group = parser if len(fields_by_model) > 1 else groups[first_model]
        flag = format_option_name(name)
        destination = _MODEL_OPTION_PREFIX + name
        help_text = _format_option_help(fields_by_model)
        if isinstance(first_field.default, bool):
            group.add_argument(flag, dest=destination, action=argparse.BooleanOptionalAction, help=help_text)
        else:
            group.add_argument(flag, dest=destination, metavar="X", help=help_text)


def _format_option_help(fields_by_model: dict[str, FieldInfo]) -> str:
    descriptions = []
    for model, field in fields_by_model.items():
        description = get_args(field.type)[-1].description
        if field.default is not None:
            description += f" (default: {field.default})"
        descriptions.append(f"{model}: {description}" if len(fields_by_model) > 1 else description)
    # argparse treats help text as a %-format string.
    return "; ".join(descriptions).replace("%", "%%")


def run(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.notebook import build_training_rows, train
    from curbcast.terminal.release_summary import print_release

    tables = get_table_arguments(args)
    if args.export_rows:
        rows = build_training_rows(args.model, until=args.until, out=args.export_rows, settings=settings, **tables)
        print(f"Wrote {len(rows):,} rows to {args.export_rows}.")
        return
    options = {
        name.removeprefix(_MODEL_OPTION_PREFIX): value
        for name, value in vars(args).items()
        if name.startswith(_MODEL_OPTION_PREFIX) and value is not None
    }
    release = train(
        args.model,
        until=args.until,
        variant=args.variant,
        seed=args.seed,
        candidate=args.candidate,
        options=options,
        settings=settings,
        **tables,
    )
    print_release(release, settings)
