"""Runs the guide in docs/adding-a-feature.md, from the declaration of a view to a live prediction and `skew`."""

import json
import re
import shlex
from pathlib import Path

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.client import Client, FeatureLog
from curbcast.schemas.settings import HOUR
from tests.harness.deployment import Deployment, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "adding-a-feature.md").read_text()
FEATURE = "store.preparation_s"
WINDOW_MS = 2 * HOUR
STEP_MS = WINDOW_MS // 60


def test_guide_serves_the_view_without_skew(kafka, redis_url, prefix, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    [features_text] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    Path("features.toml").write_text(features_text)
    commands = {
        line.split()[1]: shlex.split(line)[1:] for line in re.findall(r"^curbcast [a-z]+ .*--.*", PAGE, re.MULTILINE)
    }
    assert list(commands) == ["simulate", "train", "worker", "publish", "tail", "skew"]

    def run_command(name, *arguments):
        assert main([*commands[name], "--kafka", kafka, "--prefix", prefix, *arguments]) == 0
        return capfd.readouterr().out

    run_command("simulate")
    assert f"gain from feature {FEATURE} (s): mean" in run_command("train")
    options = dict(zip(commands["worker"][1::2], commands["worker"][2::2], strict=True))
    settings = {name.removeprefix("--").replace("-", "_"): value for name, value in options.items()}
    with Deployment(kafka, redis_url, prefix, tmp_path, **settings) as deployment:
        run_command("publish")
        deployment.start_worker()
        wait_until(lambda: bool(deployment.get_assigned_shards()))
        deployment.wait_for_end_offsets()
    with Client(kafka=kafka, prefix=prefix) as client:
        records = list(client.predictions(FeatureLog, from_beginning=True, follow=False))

    assert json.loads(run_command("tail").splitlines()[0])["id"] in {record.id for record in records}
    etas_by_id = {eta["id"]: eta for eta in deployment.read_topic("pickup-etas")}
    assert 0.05 < len(records) / len(etas_by_id) < 0.15
    orders = pl.read_parquet("history/orders.parquet").with_columns(pl.col(pl.Datetime).dt.epoch("ms"))
    promises = [record for record in records if record.id.startswith("promise") and record.features[FEATURE]]
    assert len(promises) > 10
    for record in promises:
        assert record.model.startswith("pickup-eta@v1")
        assert record.eta_s == etas_by_id[record.id]["eta_s"]
        pickups = orders.filter(
            pl.col("picked_up_at").is_between((record.ts - WINDOW_MS) // STEP_MS * STEP_MS, record.ts, "left"),
            place_id=orders.filter(order_id=record.order_id)["place_id"][0],
        )
        expected_s = (pickups["picked_up_at"] - pickups["assigned_at"]).mean() / 1000
        assert record.features[FEATURE] == pytest.approx(expected_s)
    assert "no mismatch" in run_command("skew", "--max-mismatch", "0")
