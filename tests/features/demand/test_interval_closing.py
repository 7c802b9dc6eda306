import random

import pytest

from curbcast.features.demand.lags import LAGS, Lag
from curbcast.schemas.events import OrderEvent, Ping
from curbcast.schemas.settings import DAY, HOUR, MINUTE, WEEK
from tests.features.demand.harness import (
    MONDAY_MS,
    DemandHarness,
    make_hourly_requests,
    make_request,
    make_square,
    parse_local_time,
    run_events,
    write_zones_file,
)
from tests.harness.engine_harness import build_batch


def get_lag_total(harness, start, *, days=0, intervals=0):
    """Return the total of one lag of the forecast at `start`, or None if that lag is unavailable."""
    matrix = harness.get_demand_features(start).lags[LAGS.index(Lag(days, intervals))]
    return None if matrix is None else matrix.total


def test_each_known_origin_gets_a_record_even_after_an_empty_interval():
    harness = run_events([make_request(MONDAY_MS + 5), make_request(MONDAY_MS + HOUR, "c", "a")], MONDAY_MS + 3 * HOUR)
    hours_and_origins = [
        ((forecast.interval_start - MONDAY_MS) // HOUR, forecast.origin_zone) for forecast in harness.forecasts
    ]
    assert hours_and_origins == [(1, "a"), (2, "a"), (2, "c"), (3, "a"), (3, "c")]
    assert {(forecast.model, forecast.interval_s) for forecast in harness.forecasts} == {("fallback", 3600)}
    assert harness.online_keys[f"demand:{MONDAY_MS + HOUR}"] == {"a|b": 1}


def test_every_zone_of_the_file_is_a_known_origin(tmp_path):
    zones = [({"zone": zone_id}, [make_square(index, 0)]) for index, zone_id in enumerate("abc")]
    path = write_zones_file(tmp_path / "zones.json", *zones)
    harness = run_events([make_request(MONDAY_MS)], MONDAY_MS + HOUR, zones=path)
    demand_by_origin = {forecast.origin_zone: forecast.demand for forecast in harness.forecasts}
    assert demand_by_origin == {"a": {"b": 1}, "b": {}, "c": {}}


def test_long_gap_is_forecast_for_one_day_and_unavailable_after_it():
    second_ts = MONDAY_MS + 5 * DAY
    third_ts = second_ts + 365 * DAY
    harness = run_events([make_request(ts) for ts in (MONDAY_MS, second_ts, third_ts)], third_ts + HOUR)
    expected_starts = [ts + hour * HOUR for ts in (MONDAY_MS, second_ts) for hour in range(1, 25)]
    assert harness.get_forecast_starts() == [*expected_starts, third_ts + HOUR]
    assert [get_lag_total(harness, second_ts + HOUR, days=days) for days in (5, 4, 1)] == [0, None, None]


@pytest.mark.parametrize("seed", range(6))
def test_forecasts_are_independent_of_batching_watermarks_restarts_and_later_events(seed):
    rng = random.Random(seed)
    ts = MONDAY_MS
    events = []
    for index in range(250):
        ts += rng.choice([MINUTE] * 60 + [HOUR] * 10 + [3 * DAY if index % 2 else 30 * HOUR])
        zone_ids = "abcdefgh"[: 2 + index // 40]
        events.append(make_request(ts, *rng.choices(zone_ids, k=2)))
    end_ms = ts + 2 * HOUR
    single_batch = run_events(events, end_ms, keep_demand="2d")

    ahead_of_watermark = run_events(events, 0, keep_demand="2d")
    ahead_of_watermark.restart_engine()

    many_batches = DemandHarness(keep_demand="2d")
    remaining = events
    while remaining:
        batch_size = rng.choice([1, 3, 40])
        many_batches.process_events(remaining[:batch_size], remaining[0].ts - rng.choice([0, 5 * HOUR, 4 * DAY]))
        remaining = remaining[batch_size:]
        if rng.random() < 0.4:
            many_batches.restart_engine()

    for harness in (ahead_of_watermark, many_batches):
        harness.process_events([], end_ms)
        assert harness.forecasts == single_batch.forecasts
        assert harness.get_od_counts() == single_batch.get_od_counts()

    cutoff_ms = events[150].ts
    truncated = run_events(events[:150], cutoff_ms, keep_demand="2d")
    assert truncated.forecasts
    assert truncated.forecasts == [record for record in single_batch.forecasts if record.interval_start <= cutoff_ms]


def test_outage_is_unavailable_until_late_requests_arrive():
    noon = MONDAY_MS + 2 * DAY + 12 * HOUR
    harness = run_events(make_hourly_requests(MONDAY_MS, [40] * 60 + [0, 1, 40]), noon + 3 * HOUR)
    totals = [get_lag_total(harness, noon + 3 * HOUR, intervals=offset) for offset in (4, 3, 2, 1)]
    assert totals == [40, None, None, 40]
    assert harness.diagnostic_counts["intervals taken for outages"] == 2
    assert not {noon, noon + HOUR} & set(harness.get_labeled_starts())
    forecasts = [harness.get_forecast_demand(noon + hours * HOUR) for hours in (1, 2, 3)]
    assert forecasts == pytest.approx([40] * 3, rel=0.02)

    harness.process_events(make_hourly_requests(noon, [35]), noon + 4 * HOUR)
    assert get_lag_total(harness, noon + 4 * HOUR, intervals=4) == 35


def test_incomplete_interval_is_unavailable_but_low_demand_is_valid():
    noon = MONDAY_MS + DAY + 12 * HOUR
    history = make_hourly_requests(MONDAY_MS, [60] * 36)
    incomplete = run_events(history + make_hourly_requests(noon, [60])[:20], noon + HOUR)
    low_demand = run_events(history + make_hourly_requests(noon, [20]), noon + HOUR)
    assert get_lag_total(incomplete, noon + HOUR, intervals=1) is None
    assert get_lag_total(low_demand, noon + HOUR, intervals=1) == 20


@pytest.mark.parametrize("interval", ["1h", "15m", "5m"])
@pytest.mark.parametrize("seed", range(3))
def test_collapse_lowers_the_forecast_and_recovery_restores_it(interval, seed):
    rng = random.Random(seed)
    collapse_ms = MONDAY_MS + DAY + 2 * HOUR
    recovery_ms = collapse_ms + 9 * HOUR
    sparse_requests = [make_request(collapse_ms + rng.randrange(9 * HOUR)) for _ in range(27)]
    harness = run_events(make_hourly_requests(MONDAY_MS, [100] * 26), interval=interval)
    harness.process_events(sparse_requests, collapse_ms + 2 * HOUR)
    harness.restart_engine()
    harness.process_events(make_hourly_requests(recovery_ms, [100] * 2), recovery_ms + 2 * HOUR)

    def get_hourly_forecast(start_ms):
        starts = range(start_ms, start_ms + HOUR, harness.context.calendar.interval_ms)
        return sum(map(harness.get_forecast_demand, starts))

    assert all(get_hourly_forecast(collapse_ms + hours * HOUR) < 20 for hours in range(5, 9))
    assert get_hourly_forecast(recovery_ms + HOUR) == pytest.approx(100, rel=0.1)


def test_intervals_of_a_collapse_get_their_labels_once_it_is_confirmed():
    collapse_ms = MONDAY_MS + 2 * DAY
    harness = run_events(make_hourly_requests(MONDAY_MS, [100] * 48 + [3, 0, 2, 3]), collapse_ms + 3 * HOUR)
    assert max(harness.get_labeled_starts()) < collapse_ms
    harness.restart_engine()
    harness.process_events([], collapse_ms + 4 * HOUR)
    assert harness.get_labeled_starts()[-4:] == [collapse_ms + hours * HOUR for hours in range(4)]
    assert [get_lag_total(harness, collapse_ms + 4 * HOUR, intervals=offset) for offset in (4, 3, 2, 1)] == [3, 0, 2, 3]


@pytest.mark.parametrize("hourly_counts", [[0] * 12, [2] + [0] * 8 + [1], [0, 0, 0, 0, 0, 100] * 3 + [0]])
def test_outages_do_not_lower_the_forecast(hourly_counts):
    outage_ms = MONDAY_MS + 2 * DAY
    end_ms = outage_ms + (len(hourly_counts) + 1) * HOUR
    harness = run_events(make_hourly_requests(MONDAY_MS, [100] * 48 + hourly_counts + [100]), end_ms)
    assert all(harness.get_forecast_demand(start) > 85 for start in range(outage_ms, end_ms + 1, HOUR))


def make_other_input(event_type, start_ms, end_ms):
    times_ms = range(start_ms, end_ms, 4 * MINUTE)
    if event_type is Ping:
        return [Ping("c", ts, 52.5, 13.4) for ts in times_ms]
    return [OrderEvent("assigned", str(ts), ts, f"c{ts}", 52.5, 13.4) for ts in times_ms]


@pytest.mark.parametrize("event_type", [Ping, OrderEvent])
@pytest.mark.parametrize("gap_counts", [[0] * 8, [0, 0, 0, 0, 1, 0, 0, 0]])
def test_fall_to_zero_is_a_collapse_while_other_input_continues(event_type, gap_counts):
    gap_ms = MONDAY_MS + 2 * DAY
    harness = run_events(make_hourly_requests(MONDAY_MS, [100] * 48))
    for hour, count in enumerate([*gap_counts, 100, 100]):
        start = gap_ms + hour * HOUR
        other_events = make_other_input(event_type, start, start + HOUR)
        harness.process_events(make_hourly_requests(start, [count]) + other_events, start + HOUR)
        harness.restart_engine()
    forecasts = [harness.get_forecast_demand(gap_ms + hours * HOUR) for hours in range(11)]
    assert min(forecasts[:3]) > 85
    assert max(forecasts[3:9]) <= 1
    assert forecasts[10] == pytest.approx(100, rel=0.15)
    assert harness.get_labeled_starts()[-10:] == [gap_ms + hours * HOUR for hours in range(10)]


@pytest.mark.parametrize("active_hours", [0, 2])
def test_gap_remains_an_outage_if_other_input_stops_too(active_hours):
    gap_ms = MONDAY_MS + 2 * DAY
    end_ms = gap_ms + 8 * HOUR
    pings = [*make_other_input(Ping, MONDAY_MS, gap_ms + active_hours * HOUR), Ping("c", end_ms, 52.5, 13.4)]
    harness = run_events(make_hourly_requests(MONDAY_MS, [100] * 48) + pings)
    assert all(harness.get_forecast_demand(start) > 85 for start in range(gap_ms, end_ms + 1, HOUR))


@pytest.mark.parametrize("has_pings", [False, True])
def test_regularly_empty_hours_count_as_zero_demand(has_pings):
    daily_counts = [0] * 8 + [30] * 16
    thursday = MONDAY_MS + 3 * DAY
    pings = make_other_input(Ping, MONDAY_MS, thursday + 9 * HOUR) if has_pings else []
    requests = make_hourly_requests(MONDAY_MS, daily_counts * 3 + daily_counts[:9])
    harness = run_events(requests + pings, thursday + 9 * HOUR)
    assert get_lag_total(harness, thursday + 5 * HOUR, intervals=1) == 0
    assert harness.get_forecast_demand(thursday + 5 * HOUR) < 1
    assert harness.get_forecast_demand(thursday + 8 * HOUR) > 20


def test_long_gap_in_a_low_volume_stream_becomes_an_outage():
    end_ms = MONDAY_MS + 2 * DAY + 6 * HOUR
    harness = run_events(make_hourly_requests(MONDAY_MS, [3] * 48), end_ms)
    totals = [get_lag_total(harness, end_ms, intervals=offset) for offset in range(6, 0, -1)]
    assert totals == [0, 0, 0, None, None, None]


@pytest.mark.parametrize(("day", "hour_count"), [("2024-03-10", 23), ("2023-11-05", 25)])
def test_daylight_saving_day_keeps_all_counts_and_lags_follow_local_time(day, hour_count):
    timezone = "America/Chicago"
    midnight = parse_local_time(day, timezone)
    nine_am = parse_local_time(f"{day} 09:00", timezone)
    day_end = parse_local_time(f"{day} 23:59", timezone)
    counts = [1 + hour % 7 for hour in range(24 + hour_count)]
    harness = run_events(make_hourly_requests(midnight - DAY, counts), nine_am + WEEK, timezone=timezone)
    assert [count for _, count in sorted(harness.get_od_counts().items())] == counts
    assert sum(midnight <= start < day_end for start in harness.get_forecast_starts()) == hour_count
    assert get_lag_total(harness, nine_am, days=1) == counts[9]
    assert get_lag_total(harness, nine_am, intervals=1) == counts[8 + hour_count]


@pytest.mark.parametrize("day", ["2024-04-07", "2024-10-06"])
def test_half_hour_clock_change_closes_every_interval_with_counts(day):
    timezone = "Australia/Lord_Howe"
    midnight = parse_local_time(day, timezone)
    harness = run_events([make_request(midnight + index * 10 * MINUTE) for index in range(36)], timezone=timezone)
    assert harness.get_od_counts().total() == 36
    assert harness.get_forecast_starts() == sorted(start for start, _, _ in harness.get_od_counts())[1:]


@pytest.mark.parametrize("keep_demand", ["1m", "2h"])
def test_intervals_close_after_all_counters_have_expired(keep_demand):
    requests = make_hourly_requests(MONDAY_MS, [2, 0, 0, 0, 0, 2, 2])
    harness = run_events(requests, MONDAY_MS + 12 * HOUR, keep_demand=keep_demand)
    assert not harness.get_od_counts()
    assert len(harness.get_labeled_starts()) > 1
    assert harness.requests


def test_low_latency_engine_makes_equal_forecasts_in_chunks_without_a_backlog():
    hourly_counts = [5, 8, 3, 6]
    hourly_requests = [
        make_hourly_requests(MONDAY_MS + hour * HOUR, [count]) for hour, count in enumerate(hourly_counts)
    ]
    end_ms = MONDAY_MS + 5 * HOUR
    batches = [build_batch(requests, MONDAY_MS + hour * HOUR) for hour, requests in enumerate(hourly_requests, start=1)]
    batches += [build_batch([], end_ms) for _ in range(10)]
    engine = DemandHarness().engine
    forecasts = []
    pending_counts = []
    for batch in batches:
        outputs = engine.process_batch(batch, {}, low_latency=True)
        forecasts += outputs.predictions.get("od-demand", [])
        pending_counts.append(len(engine.pending_predictions))
    assert pending_counts[:5] == [1, 0, 1, 0, 1]
    assert pending_counts[-1] == 0
    assert forecasts == run_events(make_hourly_requests(MONDAY_MS, hourly_counts), end_ms).forecasts
    assert len(forecasts) == 5
