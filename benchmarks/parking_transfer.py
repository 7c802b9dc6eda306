"""Trains parking models in each of two cities, and prints their BNR on the later reports of both.

curbcast simulate --seed 1 --out first && curbcast simulate --seed 2 --out second
python -m benchmarks.parking_transfer first second
"""

import argparse
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.formatting import format_row, format_table
from curbcast.features.operator import ScoringEvent
from curbcast.models.parking.dataset import ObservationRows, build_parking_dataset
from curbcast.models.parking.options import VARIANTS
from curbcast.models.parking.predictor import decode_output, predict_with_fallback
from curbcast.models.parking.rewards import Array, compute_bnr, debias_labels, parse_rewards
from curbcast.models.runtime.onnx_model import create_onnx_session
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.runner import run_trainer
from curbcast.offline.history import History
from curbcast.offline.training import create_training_job
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths
from curbcast.settings import add_settings_options, load_settings

_HEADINGS = ("test city", "variant", "BNR, trained there", "BNR, trained in the other city")
_TABLE_NAMES = ("orders", "pings", "reports")
_TEST_FRACTION = 0.3


@dataclass(frozen=True)
class City:
    """A city's history, split in time into `training_events` and the later `test_reports`."""

    name: str
    job: TrainingJob
    training_events: list[ScoringEvent[Any, Any]]
    test_reports: ObservationRows

    def train_model(self, variant: str, seed: int) -> TrainingResult:
        return run_trainer(replace(self.job, scoring_events=iter(self.training_events), variant=variant, seed=seed))

    def evaluate_model(self, result: TrainingResult) -> float:
        """Return the BNR of `result`. Its ONNX file runs directly, since serving would apply the training area."""
        reports = self.test_reports
        session, _, output_names = create_onnx_session(result.files["model"])
        x = reports.statistics if result.parameters["statistics"] else reports.sums
        (output,) = session.run(output_names, {"x": x})
        return self.evaluate_levels(decode_output(output, reports.sums).levels)

    def evaluate_levels(self, levels: Array) -> float:
        """Return the BNR of `levels`, one for each test report, corrected for the assumed share of wrong reports."""
        labels = debias_labels(self.test_reports.value, self.job.options.wrong_reports)
        return compute_bnr(levels, labels, parse_rewards(self.job.options.rewards))


def load_city(directory: Path, settings: Settings) -> City:
    """Replay the Parquet tables in `directory`."""
    tables = TablePaths(**{name: [directory / f"{name}.parquet"] for name in _TABLE_NAMES})
    job = create_training_job("parking", History(tables, settings).iter_batches(), settings)
    events = list(job.scoring_events)
    reports = build_parking_dataset(events, settings, include_statistics=True).reports
    test_start_ms = reports.ts[int(len(reports) * (1 - _TEST_FRACTION))]
    training_events = [event for event in events if event.ts < test_start_ms]
    return City(directory.name, job, training_events, reports.select_rows(reports.ts >= test_start_ms))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs=2, type=Path, metavar="DIR", help="a city's orders, pings and reports")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["network-published", "network", "nearby"])
    parser.add_argument("--seeds", type=int, default=3)
    add_settings_options(parser)
    args = parser.parse_args(argv)
    settings = load_settings(vars(args))
    cities = [load_city(directory, settings) for directory in args.directories]

    print(format_table(_HEADINGS, rows=[]))
    for city in cities:
        fallback_bnr = city.evaluate_levels(predict_with_fallback(city.test_reports.sums).levels)
        print(format_row((city.name, "fallback", f"{fallback_bnr:.3f}", "-")))
    for variant in args.variants:
        results = [[city.train_model(variant, seed) for seed in range(args.seeds)] for city in cities]
        for city, local_results, other_results in zip(cities, results, reversed(results), strict=True):
            scores = [statistics.mean(map(city.evaluate_model, group)) for group in (local_results, other_results)]
            print(format_row((city.name, variant, *(f"{score:.3f}" for score in scores))), flush=True)


if __name__ == "__main__":
    main()
