"""Runs each benchmark at a tiny size. No test asserts on speed."""

import re
import sys
from types import SimpleNamespace

import pytest

from benchmarks import (
    agreement,
    commands,
    dispatch,
    drive_to_walk,
    erasure,
    faults,
    latency,
    queries,
    rebalance,
    scale,
    sizing,
    soak,
    throughput,
)
from benchmarks.environment import ASSIGNMENT_LOG_MESSAGE, WorkerMeasurement, open_environment
from benchmarks.workload import generate_workload_events, publish_workload
from curbcast.features.parking.mode_detection import ModeThresholds
from curbcast.local.process import ChildProcess
from curbcast.schemas.errors import CurbcastError
from tests.conftest import skip_or_fail_in_ci


@pytest.fixture
def environment(apache_kafka):
    with open_environment(apache_kafka) as environment:
        yield environment


def test_throughput_measures_every_case(environment, prefix):
    rates = throughput.measure_throughput(
        environment, event_count=5000, courier_count=100, round_count=1, prefix=prefix
    )
    assert list(rates) == [throughput.BASELINE_CASE, *throughput.CASES]
    assert all(rate > 0 for (rate,) in rates.values())


def test_release_comparison_runs_both_versions(environment, prefix):
    try:
        comparison = throughput.compare_with_release(
            environment, event_count=5000, courier_count=100, round_count=1, prefix=prefix
        )
    except CurbcastError as error:
        if "git history" in str(error):
            skip_or_fail_in_ci(str(error))
        raise
    assert list(comparison) == list(throughput.RELEASE_CASES)
    for runs_by_version in comparison.values():
        assert {version: len(runs) for version, runs in runs_by_version.items()} == {"current": 1, "0.1.0": 1}


def test_release_ratios_are_current_over_release_within_each_round():
    def build_runs(*durations_s):
        return [WorkerMeasurement(seconds, cpu_s=[seconds], peak_bytes=0, redis_cpu_s=0) for seconds in durations_s]

    comparison = {"case": {"current": build_runs(1, 2, 10), "0.1.0": build_runs(2, 8, 5)}}
    row = throughput.format_release_comparison(comparison, event_count=1000).splitlines()[-1]
    assert row == "| case | 500 (100 to 1,000) | 200 (125 to 500) | 2.00 (0.50 to 4.00) | 0.50 (0.25 to 2.00) |"


def test_latency_times_the_same_assignments_for_echo_and_worker(environment, prefix):
    latencies_ms = latency.measure_steady_latency(environment, duration_s=2, events_per_s=1000, prefix=prefix)
    assert list(latencies_ms) == [latency.ECHO_CASE, latency.FOUR_MODELS_CASE, latency.RELEASE_CASE]
    (assignment_count,) = set(map(len, latencies_ms.values()))
    assert assignment_count > 0


def test_idle_cpu_fraction_distinguishes_an_idle_worker_from_a_busy_loop(environment, prefix, tmp_path):
    command = [sys.executable, "-c", f"print({ASSIGNMENT_LOG_MESSAGE!r}, flush=True)\nwhile True: pass"]
    busy_environment = SimpleNamespace(start_worker=lambda _: ChildProcess("busy loop", command, tmp_path / "busy.log"))
    idle_fraction = latency.measure_idle_cpu_fraction(environment, duration_s=2, prefix=prefix)
    busy_fraction = latency.measure_idle_cpu_fraction(busy_environment, duration_s=1)
    assert idle_fraction < busy_fraction / 2


def test_latency_is_measured_while_intervals_close(environment, prefix):
    latencies_ms = latency.measure_latency_with_model_swaps(
        environment, duration_s=2, events_per_s=1000, ring_count=1, history_days=3, prefix=prefix
    )
    assert len(latencies_ms) > 0


def test_queries_are_measured_idle_and_under_load(environment, prefix):
    results_by_load, promise_latencies_ms = queries.measure_queries(
        environment,
        duration_s=1,
        events_per_s=500,
        courier_count=50,
        history_ms=600_000,
        includes_feast=False,
        prefix=prefix,
    )
    assert list(results_by_load) == ["idle", "500 events/s"]
    for results in results_by_load.values():
        assert list(results) == [queries.TRIP_CASE, queries.ORDER_CASE]
        assert any(result.latencies_ms for result in results.values())
    assert promise_latencies_ms
    assert queries.ORDER_CASE in queries.format_results(results_by_load)


def test_dispatch_by_quotes_delivers_sooner_than_by_distance():
    results = dispatch.compare_policies(courier_count=20, orders_per_courier_hour=2, hours=1.5, day_count=1)
    assert list(results) == list(dispatch.POLICIES)
    assert results["quotes"][0].mean_minutes < results["nearest"][0].mean_minutes


def test_sizing_measures_row_sizes_and_builds_the_table(environment, prefix):
    row_bytes = {
        entity: sizing.measure_row_bytes(environment, entity, row_count=500, prefix=f"{prefix}-{entity}")
        for entity in sizing.ENTITIES
    }
    assert row_bytes["order"].redis > row_bytes["ride"].redis > 0
    # With so few rows, the index's fixed cost hides the difference between the two. A hot order takes over 700 bytes.
    assert all(row_bytes["courier"].replica < row_bytes[entity].replica < 400 for entity in ("order", "ride"))
    assert row_bytes["courier"].owner > 100
    usage = sizing.measure_steady_state_usage(environment, duration_s=1, events_per_s=1000, prefix=prefix)
    table = sizing.format_sizing_table(row_bytes, usage, environment.build_settings(prefix))
    assert table.splitlines()[-1].startswith("| 1,000,000 | 92,356 | 12 | 24 | ")


def test_scale_measures_a_fleet_and_each_worker(environment, prefix):
    assert scale.measure_fleet(environment, event_count=5000, courier_count=100, prefix=prefix)["couriers"] == "100"
    settings = environment.build_settings(f"{prefix}-scale-out", partitions=scale.SHARD_COUNT)
    publish_workload(settings, generate_workload_events(5000, courier_count=100))
    assert len(scale.measure_scale_out(environment, worker_count=2, prefix=settings.prefix).cpu_s) == 2


def test_rebalance_measures_both_pauses_and_a_restart(environment, prefix):
    result = rebalance.measure_rebalance(environment, courier_count=10, duration_s=1, prefix=prefix)
    assert result.order_count == 500
    assert min(result.join_pause_s, result.leave_pause_s, result.restart_s, result.max_redis_latency_s) > 0


def test_scale_restarts_a_worker_with_two_days_of_orders(environment, prefix):
    row = scale.measure_history_restart(environment, courier_count=24, prefix=prefix, settle_s=0)
    assert (row["orders"], row["rides"]) == ("1,200", "600")
    assert environment.redis.hlen(f"{prefix}:state:city:orders") < 100
    assert len(environment.redis.keys(f"{prefix}:order:*")) == 1201


def test_soak_samples_each_day(environment, prefix):
    first_day, second_day = soak.measure_daily_memory(environment, days=2, courier_count=3, prefix=prefix)
    assert second_day.redis_key_count > first_day.redis_key_count > 0


def test_commands_report_time_and_memory(environment, prefix):
    results = commands.measure_commands(environment, days=1, courier_count=10, prefix=prefix)
    assert results.pop("events") != "0"
    assert all(re.match(r"[\d.]+ s, [\d,]+ MB", cell) for cell in results.values())
    assert results["`backtest`"].endswith("times as fast as 0.1.0")


def test_erasure_reports_the_cpu_time_of_each_process(environment, prefix):
    cpu_times_s = erasure.measure_erasure(environment, prefix, order_count=500, erased_count=10)
    assert list(cpu_times_s) == ["erase command", "worker", "Redis"]
    assert cpu_times_s["erase command"] > 0


def test_agreement_compares_every_topic(environment, prefix):
    rows = agreement.measure_differences(
        environment, event_count=5000, courier_count=100, worker_count=2, prefix=prefix
    )
    assert len(rows) == len(agreement.ESTIMATE_FIELDS)
    assert {mismatch_share for _, _, mismatch_share, _ in agreement.measure_skew(environment, f"{prefix}-single")} == {
        "0.0%"
    }


def test_tuning_grid_covers_the_mode_thresholds():
    assert drive_to_walk.PARAMETER_GRID.keys() == set(ModeThresholds._fields)


def test_fault_run_matches_the_fault_free_run(java, capsys):
    faults.main(["--events", "6000", "--faults", "2", "--kinds", "kill_worker", "truncate_logs"])
    output = capsys.readouterr().out
    assert "truncate_logs" in output
    assert "equal those of the fault-free run" in output
