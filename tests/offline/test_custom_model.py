import runpy
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
import pytest

from curbcast.models.training.trees import trees_to_onnx
from tests.models.training.test_export import run_onnx_file
from tests.offline.conftest import TRAINING_CUTOFF_MS, run_cli

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_model.py"))


@pytest.fixture(scope="module")
def rows_path(table_paths, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    assert run_cli("train", "trip-eta", trips=table_paths["trips"], until=TRAINING_CUTOFF_MS, export_rows=path) == 0
    return path


def write_constant_model(path, column_count, eta_s):
    x = np.random.default_rng(0).random((100, column_count))
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(x, x[:, 0] + eta_s), num_boost_round=1)
    path.write_bytes(trees_to_onnx(booster, x))
    return path


def test_example_model_is_served_on_the_exported_features(table_paths, rows_path, tmp_path):
    onnx_path = tmp_path / "own.onnx"
    EXAMPLE["main"](rows_path, onnx_path)
    assert run_cli("models", "add", "trip-eta", onnx_path, rows=rows_path, models=tmp_path) == 0
    assert run_cli("models", "promote", "trip-eta", "v1", models=tmp_path) == 0
    assert run_cli("backtest", trips=table_paths["trips"], models=tmp_path, out=tmp_path, predict="trip-eta") == 0
    predictions = pl.read_ndjson(tmp_path / "trip-etas.jsonl").drop("id")
    rows = pl.read_parquet(rows_path).join(predictions, left_on="id", right_on="request_id")
    assert len(rows) > 2000
    assert rows["known_at"].max() < TRAINING_CUTOFF_MS
    assert rows["model"].str.starts_with("trip-eta@v1").all()
    expected_s = run_onnx_file(onnx_path.read_bytes(), rows.select("^x_.*$").to_numpy(order="c"))
    np.testing.assert_allclose(rows["eta_s"], expected_s[:, 0], atol=0.06)
    assert rows.filter(split="train")["known_at"].max() < rows.filter(split="validation")["ts"].min()

    distant_path = tmp_path / "distant.parquet"
    pl.read_parquet(table_paths["trips"]).head(5).with_columns(pl.col("origin_lat", "dest_lat") + 2).write_parquet(
        distant_path
    )
    assert run_cli("backtest", trips=distant_path, models=tmp_path, out=tmp_path, predict="trip-eta") == 0
    assert pl.read_ndjson(tmp_path / "trip-etas.jsonl")["model"].to_list() == ["fallback"] * 5
    assert "The fallback answered 5 requests" in (tmp_path / "report.json").read_text()


def test_poor_model_stays_inactive_and_invalid_input_is_rejected(table_paths, rows_path, tmp_path, capsys):
    column_count = pl.read_parquet(rows_path).select("^x_.*$").width
    poor_model = write_constant_model(tmp_path / "poor.onnx", column_count, eta_s=600)
    narrow_model = write_constant_model(tmp_path / "narrow.onnx", column_count - 1, eta_s=600)
    for task_name, onnx_path, rows, expected_status, expected_message in [
        ("trip-eta", poor_model, rows_path, 0, "lost to the fallback and the router"),
        ("trip-eta", narrow_model, rows_path, 1, f"and {column_count} columns"),
        ("trip-eta", rows_path, rows_path, 1, "not a usable ONNX file"),
        ("trip-eta", poor_model, table_paths["trips"], 1, "was not written by `curbcast train --export-rows`"),
        ("pickup-eta", poor_model, rows_path, 1, "holds rows of trip-eta"),
        ("parking", poor_model, rows_path, 1, "for pickup-eta, delivery-eta, trip-eta, not for parking"),
    ]:
        assert run_cli("models", "add", task_name, onnx_path, rows=rows, models=tmp_path / "models") == expected_status
        assert expected_message in "".join(capsys.readouterr())
    assert [path.name.partition("-")[0] for path in tmp_path.glob("models/*/[!.]*")] == ["v1"]
