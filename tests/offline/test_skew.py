"""The feature log's sampling, and `curbcast skew` on files. The guide's test runs both on a live worker."""

import json

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.client.predictions import RecordDeduplicator
from curbcast.schemas.events import Ping
from curbcast.schemas.predictions import FeatureLog
from curbcast.schemas.settings import MINUTE
from tests.features.eta.declared.helpers import START_MS, build_assignment, create_harness, write_file

ORDERS = [build_assignment(f"o{index}", index) for index in range(400)]


def test_sample_depends_only_on_the_prediction_id(tmp_path):
    def list_logged_ids(share, orders):
        records = create_harness(tmp_path, log_features=share).process_events(orders).feature_logs
        return {record.id for record in records if record.id.startswith("promise")}

    sampled_ids = list_logged_ids(0.25, ORDERS)
    assert 70 < len(sampled_ids) < 130
    assert list_logged_ids(0.25, ORDERS[:150]) | list_logged_ids(0.25, ORDERS[150:]) == sampled_ids
    assert sampled_ids < list_logged_ids(0.5, ORDERS)
    assert list_logged_ids(0, ORDERS) == set()


def test_log_has_only_published_predictions_with_their_own_inputs(tmp_path):
    harness = create_harness(tmp_path, '[fields.orders]\nsize = "number"\n', refresh="off")
    events = [
        build_assignment("a", 0, "c1", size=1.0),
        build_assignment("a", 1, "c2", size=2.0),
        Ping("c2", START_MS + MINUTE, 52.5, 13.4),
        build_assignment("b", 70, "c3", size=3.0),
    ]
    records = harness.process_events(events).feature_logs
    assert [(record.id, record.features["size"]) for record in records] == [("promise:a", 1), ("promise:b", 3)]
    assert [record.eta_s for record in records] == [record.eta_s for record in harness.predictions["pickup-eta"]]


def test_records_of_two_tasks_with_one_id_are_distinct():
    deduplicator = RecordDeduplicator(10)
    records = [FeatureLog("id", "fallback", task, START_MS, "o", "c", None, 1, {}) for task in ("a", "b", "a")]
    assert list(map(deduplicator.add_if_new, records)) == [True, True, False]


@pytest.fixture
def run_skew(tmp_path, capsys):
    """Log a backtest, and return a function that compares the log with altered orders."""
    orders = pl.DataFrame(
        {"order_id": f"o{index}", "courier_id": f"c{index}", "lat": 52.5, "lng": 13.4, "size": index, "vehicle": "van"}
        | {"assigned_at": START_MS + index * MINUTE, "picked_up_at": START_MS + (index + 2) * MINUTE}
        for index in range(10)
    )
    orders_path = tmp_path / "orders.parquet"
    orders.write_parquet(orders_path)
    features = write_file(tmp_path, "features.toml", '[fields.orders]\nsize = "number"\nvehicle = "category"\n')
    options = ["--orders", str(orders_path), "--features", features, "--predict", "pickup-eta"]
    assert main(["backtest", *options, "--log-features", "1", "--out", str(tmp_path)]) == 0

    def run_skew(alter_orders, *arguments):
        alter_orders(orders).write_parquet(orders_path)
        capsys.readouterr()
        status = main(["skew", *options, "--log", str(tmp_path / "feature-log.jsonl"), *arguments])
        return status, capsys.readouterr()

    return run_skew


def test_equal_history_has_no_mismatch(run_skew):
    status, output = run_skew(lambda orders: orders, "--max-mismatch", "0")
    assert status == 0
    assert "pickup-eta: 10 predictions compared" in output.out
    assert "no mismatch" in output.out


def test_differences_are_reported_by_feature(run_skew):
    def alter_orders(orders):
        sizes = pl.Series([0, 1, 7, None, 4, 5, 6, 7, 8, 9])
        return orders.with_columns(size=sizes, vehicle=pl.Series(["bike"] + ["van"] * 9)).head(9)

    status, output = run_skew(alter_orders, "--json")
    result = json.loads(output.out)["pickup-eta"]
    assert status == 0
    assert (result["logged_count"], result["compared_count"], result["mismatch_count"]) == (10, 9, 3)
    mismatch_counts = {name: skew["mismatch_count"] for name, skew in result["features"].items() if skew["example"]}
    assert mismatch_counts == {"size": 2, "vehicle": 1}
    assert result["features"]["size"]["mean_difference"] == 5
    status, output = run_skew(alter_orders, "--max-mismatch", "0.2")
    assert status == 1
    assert "promise:o0: van, recomputed bike" in output.out
    assert "does not reproduce 1 of the 10" in output.out


def test_unrelated_history_is_an_error(run_skew):
    status, output = run_skew(lambda orders: orders.with_columns(order_id="x" + pl.col("order_id")))
    assert status == 1
    assert "reproduces none" in output.err
    assert "no mismatch" not in output.out
