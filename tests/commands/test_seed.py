import json
import time

import pytest

from curbcast.cli import main
from curbcast.schemas.settings import DAY, HOUR, WEEK
from tests.harness.deployment import Deployment, wait_until
from tests.schemas.helpers import WEATHER_FEATURES, write_input_file


def make_ride_request(request_id, ts):
    return "ride-requests", {"request_id": request_id, "ts": ts, "origin_zone": "a", "dest_zone": "b"}


def write_trips(path, events):
    rows = (f"{event['request_id']},{event['ts']},a,b\n" for _, event in events)
    path.write_text("request_id,requested_at,origin_zone,dest_zone\n" + "".join(rows))
    return str(path)


def test_worker_applies_seeds_idempotently_and_forecasts_from_them(kafka, redis_url, prefix, tmp_path, capsys):
    start_ms = (int(time.time() * 1000) - 2 * DAY) // HOUR * HOUR
    counts = {start: 30 if start == start_ms + HOUR - WEEK else 2 for start in range(start_ms - WEEK, start_ms, HOUR)}
    history = [
        make_ride_request(f"{start}-{index}", start + index * HOUR // count)
        for start, count in counts.items()
        for index in range(count)
    ]
    trips_path = write_trips(tmp_path / "trips.csv", [*history, make_ride_request("typo", start_ms + 900 * DAY)])
    live_events = [
        history[-1],
        make_ride_request("first", start_ms),
        make_ride_request("second", start_ms + HOUR // 2),
        make_ride_request("third", start_ms + HOUR + 60_000),
    ]
    expected = {(start, "a|b"): count for start, count in (counts | {start_ms: 2, start_ms + HOUR: 1}).items()}
    with Deployment(kafka, redis_url, prefix, tmp_path, predict="od-demand") as deployment:
        for _ in range(2):
            assert main(["seed", "--trips", trips_path, *deployment.build_cli_arguments()]) == 0
        assert "summaries of history up to" in capsys.readouterr().out
        deployment.start_worker()
        wait_until(deployment.get_assigned_shards, [[0, 1, 2, 3]])
        deployment.send_events(live_events)
        wait_until(lambda: deployment.read_online_state({})["od"], expected)
        wait_until(lambda: deployment.redis.exists(f"{prefix}:demand:{start_ms + HOUR}"), 1)
        forecasts = {
            forecast["interval_start"]: forecast["demand"]["b"] for forecast in deployment.read_topic("od-demand")
        }
    assert sorted(forecasts) == [start_ms, start_ms + HOUR]
    assert forecasts[start_ms] == pytest.approx(2, abs=0.5) and forecasts[start_ms + HOUR] > 12


def test_history_without_seeds_is_an_error(kafka, prefix, tmp_path, capsys):
    trips_path = write_trips(tmp_path / "trips.csv", [make_ride_request("1", 1_714_953_600_000)])
    assert main(["seed", "--trips", trips_path, "--until", "2020-01-01", "--kafka", kafka, "--prefix", prefix]) == 1
    assert "nothing to seed" in capsys.readouterr().err


def test_seed_fills_the_view_of_a_source(kafka, redis_url, prefix, tmp_path):
    start_ms = int(time.time() * 1000) - 2 * HOUR
    features_path = str(write_input_file(tmp_path, WEATHER_FEATURES, "features.toml"))
    weather_path = write_input_file(tmp_path, f"ts,rain_mm\n{start_ms},0.5\n{start_ms + HOUR},2\n")
    with Deployment(kafka, redis_url, prefix, tmp_path, features=features_path, predict="trip-eta") as deployment:
        assert main(["seed", "--source", f"weather={weather_path}", *deployment.build_cli_arguments()]) == 0
        deployment.start_worker()
        wait_until(deployment.get_assigned_shards, [[0, 1, 2, 3]])
        deployment.send_events([make_ride_request("first", start_ms + 2 * HOUR)])
        wait_until(
            lambda: json.loads(deployment.redis.hget(f"{prefix}:features:weather", "*") or "null"),
            {"rain_mm": 2, "rain_sum_mm": 2.5},
        )
