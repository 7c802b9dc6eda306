"""Trains the demo's models on its simulated city, and copies them into the package (`make demo-models`)."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.models.registry import TASK_SPECS, get_task_spec
from curbcast.models.runtime.onnx_model import ModelMetadata
from curbcast.models.runtime.repository import BOOTSTRAP_FILE_NAME
from curbcast.schemas.settings import DAY, HOUR, format_option_name
from curbcast.simulator.city_map import CityMap
from curbcast.simulator.ride_requests import RideRequestGenerator
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.tables import write_tables

MAX_FILE_BYTES = 3_000_000
# A small fleet gives about as few observations per location as the demo's short backfill does.
TRAINING_SCENARIO = replace(DEMO_SCENARIO, days=9, couriers=40, rides_per_day=8000)
_DEMAND_HISTORY_DAYS = 70


def train_demo_models(task_names: list[str]) -> None:
    """Replaces the bundled model of each task in `task_names`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        paths = write_tables(TRAINING_SCENARIO, directory)
        paths["od_counts"] = write_od_counts(
            DEMO_SCENARIO, TRAINING_SCENARIO.end, _DEMAND_HISTORY_DAYS, directory / "od-counts.parquet"
        )
        for name in task_names:
            tables = get_task_spec(name).demo_tables
            table_options = [f"{format_option_name(table)}={paths[table]}" for table in (*tables, "zones")]
            command = ["train", name, *table_options, f"--until={TRAINING_SCENARIO.end}", "--models=models"]
            subprocess.run([sys.executable, "-m", "curbcast", *command], cwd=directory, check=True)
            _remove_bootstrap(directory / "models" / name)
            _copy_into_package(directory / "models" / name)


def write_od_counts(scenario: Scenario, end_ms: int, days: int, path: Path) -> Path:
    """Writes the hourly OD counts of `scenario` for `days` before `end_ms` to the Parquet file `path`; returns it."""
    hourly_counts = RideRequestGenerator(scenario, CityMap(scenario)).generate_od_counts(
        end_ms - days * DAY, end_ms, HOUR
    )
    frames = (
        pl.DataFrame(
            {
                "interval_start": np.full(len(counts.counts), counts.interval_start),
                "origin_zone": np.take(counts.zones, counts.origins),
                "dest_zone": np.take(counts.zones, counts.dests),
                "count": counts.counts,
            }
        )
        for counts in hourly_counts
    )
    pl.concat(frames).write_parquet(path)
    return path


def _remove_bootstrap(model_directory: Path) -> None:
    """The demo builds its own state, from a larger fleet than the one that its models are trained on."""
    for path in model_directory.glob("*/model.json"):
        metadata = msgspec.json.decode(path.read_bytes(), type=ModelMetadata)
        metadata.bootstrap = None
        path.write_bytes(msgspec.json.encode(metadata))
        path.with_name(BOOTSTRAP_FILE_NAME).unlink(missing_ok=True)


def _copy_into_package(model_directory: Path) -> None:
    for path in model_directory.rglob("*"):
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            sys.exit(f"{model_directory.name}: {path.name} has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
    shutil.rmtree(DEMO_MODELS_DIRECTORY / model_directory.name, ignore_errors=True)
    shutil.copytree(model_directory, DEMO_MODELS_DIRECTORY / model_directory.name, ignore=shutil.ignore_patterns(".*"))


if __name__ == "__main__":
    train_demo_models(sys.argv[1:] or list(TASK_SPECS))
