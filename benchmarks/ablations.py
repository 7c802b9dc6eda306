"""Trains variants of one model with several seeds, and prints their validation scores as a Markdown table.

python -m benchmarks.ablations pickup-eta --orders orders.parquet --variants mstn4pat,no-side-tasks
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace

import msgspec

from benchmarks.formatting import format_row, format_table
from curbcast.commands._table_options import add_table_options, build_history
from curbcast.models.registry import TASK_SPECS
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.runner import run_trainer
from curbcast.offline.training import create_training_job
from curbcast.schemas.tables import parse_time
from curbcast.settings import add_settings_options, load_settings

_HEADINGS = ("variant", "metric", "mean", "standard deviation", "fallback", "CPU s", "ONNX kB")
# Parking's variants are trained for different objectives, so they are compared by the paper's metric.
_METRIC_NAMES = {"parking": "BNR"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=TASK_SPECS)
    parser.add_argument("--variants", help="comma-separated names (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--until", metavar="TIME")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="a trainer option")
    parser.add_argument("--reread", action="store_true", help="replay the history for each run, to save memory")
    add_table_options(parser)
    add_settings_options(parser)
    return parser


def get_scores(result: TrainingResult, metric_name: str) -> dict[str, float]:
    """Return the validation scores of `result` by source, in its main metric or the extra metric `metric_name`."""
    return result.scores if metric_name == result.metric_name else result.extra_metrics[metric_name]


def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    settings = load_settings(vars(args))
    options_module = TASK_SPECS[args.model].import_options()
    variants = args.variants.split(",") if args.variants else list(options_module.VARIANTS)
    if unknown_variants := set(variants) - set(options_module.VARIANTS):
        parser.error(f"{args.model} has no variant {', '.join(unknown_variants)}")
    option_values = {}
    for assignment in args.option:
        name, _, value = assignment.partition("=")
        option_values[name.replace("-", "_")] = value
    options = msgspec.convert(option_values, options_module.Options, strict=False)
    until_ms = args.until and parse_time(args.until, settings)

    def create_job() -> TrainingJob:
        history = build_history(args, settings).iter_batches(until_ms)
        return create_training_job(args.model, history, settings, options=options)

    cached_job = create_job()
    cached_events = [] if args.reread else list(cached_job.scoring_events)

    print(format_table(_HEADINGS, rows=[]))
    for variant in variants:
        results = []
        cpu_start_s = time.process_time()
        for seed in range(args.seeds):
            job = create_job() if args.reread else replace(cached_job, scoring_events=iter(cached_events))
            result = run_trainer(replace(job, variant=variant, seed=seed))
            results.append(result)
            print(f"{variant}, seed {seed}: {result.scores} {result.extra_metrics}", file=sys.stderr, flush=True)
        metric_name = _METRIC_NAMES.get(args.model, results[0].metric_name)
        scores = [get_scores(result, metric_name)["model"] for result in results]
        cells = (
            variant,
            metric_name,
            f"{statistics.mean(scores):.4g}",
            f"{statistics.stdev(scores):.2g}" if len(scores) > 1 else "-",
            f"{get_scores(results[0], metric_name)['fallback']:.4g}",
            f"{(time.process_time() - cpu_start_s) / args.seeds:.0f}",
            f"{sum(map(len, results[0].files.values())) / 1000:.0f}",
        )
        print(format_row(cells), flush=True)


if __name__ == "__main__":
    main()
