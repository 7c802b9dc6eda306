import json
from dataclasses import replace

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

from curbcast.models.evaluation.report import Comparison, Plot, ReportSection, Verdict
from curbcast.offline.backtest import BacktestReport, TaskResult
from curbcast.offline.measures import MEASURE_DESCRIPTIONS
from curbcast.offline.report import render_report
from curbcast.schemas.settings import HOUR
from curbcast.simulator.tables import write_tables
from tests.offline.conftest import SCENARIO, TRAINING_CUTOFF_MS, run_cli


def run_backtest_command(output_directory, **options):
    """Return the `tasks` of the report."""
    assert run_cli("backtest", out=output_directory, **options) == 0
    return json.loads((output_directory / "report.json").read_text())["tasks"]


def read_labelled_trip_etas(output_directory, trips_path):
    label_s = (pl.col("completed_at") - pl.col("requested_at")).dt.total_milliseconds() / 1000
    labels = pl.read_parquet(trips_path).select("request_id", label_s=label_s).drop_nulls()
    rows = pl.read_ndjson(output_directory / "trip-etas.jsonl").join(labels, on="request_id")
    return rows.with_columns(is_covered=pl.col("label_s").is_between("low_s", "high_s"))


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_report_metrics_match_the_prediction_files(table_paths, trained_models_directory, tmp_path):
    tasks = run_backtest_command(
        tmp_path,
        trips=table_paths["trips"],
        orders=table_paths["orders"],
        models=trained_models_directory,
        from_=TRAINING_CUTOFF_MS,
    )
    assert set(tasks) == {"pickup-eta", "delivery-eta", "trip-eta", "od-demand", "parking"}
    for topic in ("pickup-etas", "trip-etas", "parking-difficulty"):
        assert pl.read_ndjson(tmp_path / f"{topic}.jsonl")["ts"].min() >= TRAINING_CUTOFF_MS
    assert pl.read_ndjson(tmp_path / "od-demand.jsonl")["interval_start"].min() == TRAINING_CUTOFF_MS
    rows = read_labelled_trip_etas(tmp_path, table_paths["trips"])
    errors, intervals, *_ = tasks["trip-eta"]["review"]["tables"].values()
    assert errors["model"]["n"] == len(rows) > 500
    assert errors["model"]["MAE"] == pytest.approx((rows["eta_s"] - rows["label_s"]).abs().mean(), rel=1e-4)
    assert intervals["all"]["coverage %"] == pytest.approx(100 * rows["is_covered"].mean(), abs=0.2)
    assert intervals["narrowest"]["MAE"] < intervals["widest"]["MAE"]
    for name, task in tasks.items():
        review = task["review"]
        counts = review["tables"].pop("Predictions by outcome", None)
        if name.endswith("-eta"):
            total_count = sum(counts.pop("total").values())
            assert total_count == sum(task["predictions"].values()) == sum(sum(row.values()) for row in counts.values())
            verdict = review["verdict"]
            errors = review["tables"]["Error in seconds"]
            assert list(task["predictions"]) != [verdict["baseline_name"]]
            assert verdict["overall"]["model"] == pytest.approx(errors["model"]["MAE"], rel=1e-4)
            assert verdict["overall"]["baseline"] == pytest.approx(errors[verdict["baseline_name"]]["MAE"], rel=1e-4)
        measures = {measure for table in review["tables"].values() for row in table.values() for measure in row}
        assert measures <= MEASURE_DESCRIPTIONS.keys()
    pickup_etas = pl.read_ndjson(tmp_path / "pickup-etas.jsonl").filter(kind="promise")
    promises = pickup_etas.join(pl.read_parquet(table_paths["orders"]), on="order_id").filter(
        pl.col("picked_up_at") > pl.col("assigned_at"), pl.col("pickup_by") > pl.col("assigned_at")
    )
    is_late = (promises["picked_up_at"] > promises["pickup_by"]).cast(float)
    scores = tasks["pickup-eta"]["review"]["tables"]["Late probability, while the deadline is ahead"]["first ETAs"]
    assert scores["Brier"] == pytest.approx(((promises["late_probability"] - is_late) ** 2).mean(), rel=1e-4)
    assert scores["Brier"] < scores["base rate's Brier"] == pytest.approx(is_late.var(ddof=0))
    assert "promise less time elapsed" in tasks["pickup-eta"]["review"]["tables"]["Updates: error in seconds"]
    assert not any("optimistic" in note or "Drifting" in note for note in tasks["trip-eta"]["review"]["notes"])


def test_coverage_recovers_and_drift_is_flagged_after_a_slowdown(trained_models_directory, tmp_path):
    scenario = replace(SCENARIO, days=2.5, slowdown=1.6, slowdown_at=TRAINING_CUTOFF_MS)
    trips_path = write_tables(scenario, tmp_path, "parquet")["trips"]
    tasks = run_backtest_command(
        tmp_path, trips=trips_path, models=trained_models_directory, from_=TRAINING_CUTOFF_MS, predict="trip-eta"
    )
    rows = read_labelled_trip_etas(tmp_path, trips_path)
    assert rows.filter(pl.col("ts") < TRAINING_CUTOFF_MS + HOUR // 2)["is_covered"].mean() < 0.5
    assert 0.77 <= rows.filter(pl.col("ts") > TRAINING_CUTOFF_MS + 3 * HOUR)["is_covered"].mean() <= 0.85
    (note,) = (note for note in tasks["trip-eta"]["review"]["notes"] if note.startswith("Drifting"))
    assert "slowdown" in note
    assert "distance_m" not in note


def test_report_warns_of_evaluation_on_training_data(table_paths, trained_models_directory, tmp_path):
    options = {
        "trips": table_paths["trips"],
        "models": trained_models_directory,
        "predict": "trip-eta",
        "until": TRAINING_CUTOFF_MS - 24 * HOUR,
    }
    notes = run_backtest_command(tmp_path, **options)["trip-eta"]["review"]["notes"]
    assert any("optimistic" in note for note in notes)
    result = run_backtest_command(tmp_path, **options, use="trip-eta@fallback")["trip-eta"]
    assert list(result["predictions"]) == ["fallback"]


def test_only_tasks_with_input_run_and_failed_run_changes_no_file(table_paths, tmp_path, capsys):
    assert set(run_backtest_command(tmp_path, orders=table_paths["orders"])) == {
        "pickup-eta",
        "delivery-eta",
        "parking",
    }
    contents = read_file_contents(tmp_path)
    assert contents["trip-etas.jsonl"] == b""
    assert contents["pickup-etas.jsonl"] != b""
    assert run_cli("backtest", out=tmp_path, orders=table_paths["orders"], from_="2030-01-01") == 1
    assert "after the last event" in capsys.readouterr().err
    assert read_file_contents(tmp_path) == contents


def test_rejected_events_are_counted(tmp_path, capsys):
    rows = "".join(f"o{number},c1,{TRAINING_CUTOFF_MS + number},41.9,-87.7\n" for number in range(503))
    (tmp_path / "orders.csv").write_text("order_id,courier_id,assigned_at,lat,lng\n" + rows)
    run_backtest_command(tmp_path, orders=tmp_path / "orders.csv", predict="parking")
    assert "3 events were rejected: `courier_id` already has 500" in capsys.readouterr().err


def test_cancelled_at_column_ends_a_trip(tmp_path):
    header = "request_id,requested_at,origin_lat,origin_lng,dest_lat,dest_lng,completed_at,cancelled_at"
    row = "{},2026-03-02T10:00Z,41.9,-87.7,41.92,-87.7,2026-03-02T10:08Z,{}"
    rows = [header, row.format("completed", ""), row.format("cancelled", "2026-03-02T10:01Z")]
    (tmp_path / "trips.csv").write_text("\n".join(rows))
    result = run_backtest_command(tmp_path, trips=tmp_path / "trips.csv")["trip-eta"]
    assert result["predictions"] == {"fallback": 2}
    assert any(note.startswith("1 of 2 predictions have no label") for note in result["review"]["notes"])


def test_report_escapes_user_text(chromium):
    text = '"><img src=x onerror="document.title=1"></svg>'
    series = {text: [-1.0, None], "none": [None, None]}
    plots = [
        Plot(title=text, x_title=text, y_title=text, x=[text, "b"], series=series, style=style)
        for style in ("lines", "bars")
    ]
    section = ReportSection(tables={text: {text: {text: 1.0, "unknown": float("nan")}}}, plots=plots, notes=[text])
    comparison = Comparison(n=1, model=1.0, baseline=2.0, gain=1.0)
    section.verdict = Verdict(text, text, False, text, comparison, margin=0.5, weakest=comparison, weakest_group=text)
    report = BacktestReport(
        timezone="UTC",
        start=TRAINING_CUTOFF_MS,
        end=TRAINING_CUTOFF_MS,
        events=1,
        refused={text: 1},
        tasks={text: TaskResult(predictions={text: 1}, review=section)},
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_content(render_report(report))
        assert page.locator("img").count() == 0
        assert page.locator("svg").count() == 2
        assert page.locator("caption").inner_text() == text
        assert page.locator("h3").inner_text() == f"{text}: better"
        assert page.locator("h2").inner_text() == text
