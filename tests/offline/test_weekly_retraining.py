"""Runs the weekly recipe of docs/models.md as it is written, for a fleet without pings."""

import re
import shlex
import shutil
from pathlib import Path

import msgspec
import polars as pl
import pytest
import redis

from curbcast.cli import main
from curbcast.models.runtime.repository import ModelRepository
from curbcast.schemas.accuracy import ErrorAccumulator, HourlyErrors
from curbcast.schemas.settings import HOUR
from curbcast.schemas.storage import open_directory
from tests.offline.conftest import TRAINING_CUTOFF_MS, run_cli
from tests.offline.model_versions import load_deployed_versions

GUIDE = Path(__file__).parents[2] / "docs" / "models.md"


def test_recipe_trains_on_the_original_and_the_exported_history(
    table_paths, trained_models_directory, kafka, redis_url, prefix, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("curbcast.toml").write_text(f'kafka = "{kafka}"\nredis = "{redis_url}"\nprefix = "{prefix}"\n')
    shutil.copytree(trained_models_directory, "trained")
    trips = pl.read_parquet(table_paths["trips"])
    requested_at_ms = pl.col("requested_at").dt.epoch("ms")
    trips.filter(requested_at_ms < TRAINING_CUTOFF_MS).write_parquet("trips.parquet")
    trips.filter(requested_at_ms >= TRAINING_CUTOFF_MS - HOUR).write_parquet("published.parquet")
    assert run_cli("publish", trips="published.parquet") == 0

    (recipe,) = re.findall(r"### Retraining every week\n\n```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    commands = [shlex.split(line)[1:] for line in recipe.splitlines() if line.startswith("curbcast")]
    assert [main(command) for command in commands[:2]] == [0, 0]
    assert "rows that neither was fitted to" in capsys.readouterr().out
    assert main(commands[2]) in (0, 4)
    repository = ModelRepository(open_directory("trained"), "trip-eta")
    first, second = map(repository.read_metadata, repository.list_versions())
    assert second.trained_from == first.trained_from
    assert second.trained_until > first.trained_until + 10 * HOUR
    assert second.validation["figures"]["trips"] == pytest.approx(trips["completed_at"].count(), rel=0.02)
    comparison = second.validation["comparison"]
    is_active = load_deployed_versions(Path("trained"))[0] == "v2"
    assert is_active == (comparison["loss"] <= comparison["rival_loss"])


@pytest.mark.parametrize(
    ("shadow_mae", "label_count", "options", "expected_status"),
    [
        (130, 1000, [], 3),
        (130, 1000, ["--force"], 0),
        (101, 1000, [], 0),
        (101, 1000, ["--if-better"], 4),
        (99, 1000, ["--if-better"], 0),
        (50, 20, ["--if-better"], 4),
    ],
)
def test_promote_follows_the_live_errors(
    models_directory, redis_url, prefix, shadow_mae, label_count, options, expected_status
):
    repository = ModelRepository(open_directory(models_directory), "trip-eta")
    metadata = repository.read_metadata(repository.resolve_version("v1"))
    active_id = f"trip-eta@{metadata.version}"
    shadow_id = f"trip-eta@{repository.add_version(metadata, repository.read_onnx_files(metadata))}"
    assert run_cli("models", "shadow", "trip-eta", "v2", models=models_directory) == 0
    shadow, active = (
        ErrorAccumulator(n=label_count, absolute=label_count * mae, squared=label_count * 2 * mae**2)
        for mae in (shadow_mae, 100)
    )
    with redis.Redis.from_url(redis_url) as client:
        for version, sources in {
            shadow_id: {"model": shadow, "published": active},
            active_id: {"model": active},
        }.items():
            row = HourlyErrors("trip-eta", 0, TRAINING_CUTOFF_MS, version, "promise", sources)
            client.hset(f"{prefix}:accuracy", version, msgspec.json.encode(row))
    status = run_cli("models", "promote", "trip-eta", *options, models=models_directory, redis=redis_url, prefix=prefix)
    assert status == expected_status
    assert load_deployed_versions(models_directory) == (("v1", "v2") if status else ("v2", None))
