import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.training import runner
from curbcast.models.training.job import TrainingResult, ValidationRows, format_paired_score_key
from curbcast.offline.release import find_better_baselines
from curbcast.schemas.settings import HOUR
from curbcast.schemas.storage import open_directory
from tests.offline.conftest import TRAINING_CUTOFF_MS, run_cli
from tests.offline.model_versions import load_deployed_versions

INTERRUPTED_STATUS = 130
MAX_FSYNC_CALLS = 20


@pytest.fixture
def run_train_command(table_paths, models_directory, monkeypatch):
    """Runs `train` with a stub trainer that returns the first version's files, with the given changes."""
    repository = ModelRepository(open_directory(models_directory), "trip-eta")
    metadata = repository.read_metadata(repository.resolve_version("v1"))
    result = TrainingResult(
        files=repository.read_onnx_files(metadata),
        feature_names=metadata.features,
        parameters=metadata.parameters,
        metric_name="MAE (s)",
        scores={"model": 1, "fallback": 2},
    )

    def run_command(*arguments, **result_changes):
        monkeypatch.setattr(runner, "run_trainer", lambda job: replace(result, **result_changes))
        return run_cli("train", "trip-eta", *arguments, trips=table_paths["trips"], models=models_directory)

    return run_command


def test_model_directory_holds_only_onnx_files_metadata_and_bootstrap(trained_models_directory):
    assert {path.suffix for path in trained_models_directory.rglob("[!.]*") if path.is_file()} == {
        ".onnx",
        ".json",
        ".msgpack",
    }
    (path,) = trained_models_directory.glob("trip-eta/v1-*/model.json")
    metadata = json.loads(path.read_text())
    assert metadata["format_version"] == 1
    assert metadata["conditions"] == {"timezone": "UTC"}
    assert metadata["trained_from"] < metadata["trained_until"] <= TRAINING_CUTOFF_MS
    scores = metadata["validation"]["scores"]
    assert scores["model"] < min(scores["fallback"], scores["router"])
    assert list(metadata["references"]["distance_m"]) == ["clip", "deviation", "usual", "missing", "stretch_ms"]
    aliases = json.loads((trained_models_directory / "trip-eta/serving.json").read_text())
    assert aliases == {"format_version": 1, "active": metadata["version"], "shadow": None, "earlier": [None]}
    assert load_deployed_versions(trained_models_directory) == ("v1", None)


def build_validation_rows(excess_loss, start_ms=TRAINING_CUTOFF_MS, row_count=400):
    """Return rows on which the new version's loss exceeds the active one's by `excess_loss`, with zero-mean noise."""
    rival_losses = np.full(row_count, 100.0)
    noise = np.repeat([-20.0, 20.0], row_count // 2)
    return ValidationRows(
        measure="MAE (s)",
        ts=start_ms + np.arange(row_count),
        losses=rival_losses + noise + excess_loss,
        compute_losses=lambda _: rival_losses,
    )


@pytest.mark.parametrize(
    ("arguments", "result_changes", "expected_versions", "expected_message"),
    [
        ([], {"validation_rows": build_validation_rows(-1)}, ("v2", None), "MAE (s) 99 against 100"),
        (["--candidate"], {"validation_rows": build_validation_rows(-1)}, ("v1", None), "not in service"),
        ([], {"validation_rows": build_validation_rows(1)}, ("v1", "v2"), "runs in shadow"),
        ([], {"validation_rows": build_validation_rows(30)}, ("v1", None), "130 against 100"),
        ([], {"validation_rows": build_validation_rows(-30, row_count=100)}, ("v1", "v2"), "Too few"),
        ([], {"validation_rows": build_validation_rows(-30, TRAINING_CUTOFF_MS - HOUR)}, ("v1", "v2"), "Too few"),
        ([], {"scores": {"model": 3, "fallback": 2}}, ("v1", None), "lost to the fallback"),
        (["--timezone=Asia/Tokyo"], {"validation_rows": build_validation_rows(-1)}, ("v1", None), "another `timezone`"),
    ],
    ids=["better", "candidate", "undecided", "worse", "few rows", "seen rows", "loses", "other conditions"],
)
def test_version_replaces_the_active_one_only_if_it_is_no_worse_on_unseen_rows(
    run_train_command, models_directory, capsys, arguments, result_changes, expected_versions, expected_message
):
    assert run_train_command(*arguments, "--until", TRAINING_CUTOFF_MS - 35 * HOUR, **result_changes) == 0
    assert expected_message in capsys.readouterr().out
    assert load_deployed_versions(models_directory) == expected_versions


def test_version_that_beats_the_serving_fallback_is_not_withheld(run_train_command, models_directory, capsys):
    assert run_cli("models", "promote", "trip-eta", "fallback", models=models_directory) == 0
    assert run_train_command(scores={"model": 4.0, "fallback": 3.0}) == 0
    assert load_deployed_versions(models_directory) == (None, None)
    assert run_train_command(scores={"model": 2.0, "fallback": 3.0, "current_eta_s": 1.0}) == 0
    assert "it lost to your own ETA" in capsys.readouterr().out
    assert load_deployed_versions(models_directory) == ("v3", None)


def test_promote_refuses_a_version_that_was_worse_on_validation_rows(run_train_command, models_directory, redis_url):
    assert run_train_command(validation_rows=build_validation_rows(30)) == 0
    options = {"models": models_directory, "redis": redis_url}
    assert run_cli("models", "promote", "trip-eta", "v2", **options) == 3
    assert load_deployed_versions(models_directory) == ("v1", None)
    assert run_cli("models", "promote", "trip-eta", "v2", "--force", **options) == 0
    assert load_deployed_versions(models_directory) == ("v2", None)


@pytest.mark.parametrize(
    ("scores", "higher_is_better", "expected"),
    [
        ({"model": 5, "fallback": 4, "router": 4.5, "an oracle": 1}, False, ["the fallback", "the router"]),
        ({"model": 5, "fallback": 6, "router": 3, format_paired_score_key("router"): 2}, False, []),
        ({"model": 0.1, "fallback": 0.2}, True, ["the fallback"]),
        ({"model": None, "fallback": 0.2}, True, ["the fallback"]),
    ],
)
def test_find_better_baselines(scores, higher_is_better, expected):
    assert find_better_baselines({"scores": scores, "higher_is_better": higher_is_better}) == expected


def test_invalid_onnx_file_is_not_saved(run_train_command, models_directory, capsys):
    assert run_train_command(files={"model": b"nonsense"}) == 1
    assert "not a usable ONNX file" in capsys.readouterr().err
    assert len(ModelRepository(open_directory(models_directory), "trip-eta").list_versions()) == 1


def test_interruption_at_any_write_leaves_a_complete_active_model(run_train_command, models_directory, monkeypatch):
    repository = ModelRepository(open_directory(models_directory), "trip-eta")
    for successful_call_count in range(MAX_FSYNC_CALLS):
        fsync_results = [None] * MAX_FSYNC_CALLS
        fsync_results[successful_call_count] = KeyboardInterrupt
        monkeypatch.setattr(os, "fsync", Mock(side_effect=fsync_results))
        status = run_train_command(validation_rows=build_validation_rows(-1))
        for version in repository.list_versions():
            assert repository.read_onnx_files(repository.read_metadata(version))
        active_version, _ = load_deployed_versions(models_directory)
        assert active_version in ("v1", repository.resolve_version("latest").partition("-")[0])
        if status != INTERRUPTED_STATUS:
            break
    assert status == 0
    assert successful_call_count >= 5
    assert not list(models_directory.glob("trip-eta/.unfinished*"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--variant", "nope"), "has no variant 'nope'; it has"),
        (("--huber-omega", "2"), "--huber-omega: Expected `float` < 1"),
        (("--wrong-reports", "0.1"), "--wrong-reports is not an option of trip-eta"),
        (("--until", "2020-01-01"), "cannot train trip-eta: 0 labelled rows"),
        (("--seed", "-1"), "--seed"),
    ],
)
def test_invalid_option_is_named(table_paths, models_directory, capsys, arguments, expected_message):
    assert run_cli("train", "trip-eta", *arguments, trips=table_paths["trips"], models=models_directory) == 1
    assert expected_message in capsys.readouterr().err
    assert load_deployed_versions(models_directory) == ("v1", None)


def test_missing_table_or_dependency_is_named(table_paths, tmp_path, capsys, monkeypatch):
    assert run_cli("train", "pickup-eta", trips=table_paths["trips"], models=tmp_path) == 1
    assert "pickup-eta needs --orders" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert run_cli("train", "trip-eta", trips=table_paths["trips"], models=tmp_path) == 1
    assert "needs lightgbm: in a clone of curbcast, run pip install '.[train]'" in capsys.readouterr().err


def test_building_the_parsers_imports_no_large_library():
    code = """
import sys
from curbcast.cli import build_parser
for command in ("train", "backtest", "models"):
    build_parser(command)
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "curbcast.models.trip.options" in modules
    assert not {"torch", "numpy", "onnxruntime", "polars"} & set(modules)
