import json
import re
import time
import urllib.error
import urllib.request
from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace

import polars as pl

from curbcast.cli import main
from curbcast.local.process import find_free_port
from curbcast.local.redis_server import RedisServer
from curbcast.operations.dead_letters import replay_dead_letters
from curbcast.operations.record_checks import _check_clock_skew
from curbcast.operations.topic_checks import check_topics
from curbcast.schemas.predictions import DeadLetter
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from curbcast.streams.worker.metrics_server import get_liveness_error, get_readiness_error
from curbcast.streams.worker.stats import WorkerStats
from tests.harness.deployment import REPOSITORY_ROOT, Deployment, wait_until
from tests.harness.event_generator import HOUR, START_MS, generate_events


def run_command(deployment, capsys, *arguments):
    capsys.readouterr()
    return main([*arguments, *deployment.build_cli_arguments()]), capsys.readouterr().out


def test_erase_works_with_and_without_workers_and_survives_rebuild(deployment, capsys):
    events = generate_events(5, 4000, courier_count=20, duration_hours=2)
    courier_ids = {"c1": "erased-first", "c2": "erased-second", "c3": "not-erased"}
    for _, event in events:
        if event.get("courier_id") in courier_ids:
            event["courier_id"] = courier_ids[event["courier_id"]]
    deployment.send_events(events)
    workers = [deployment.start_worker(), deployment.start_worker()]
    wait_until(deployment.get_assigned_shards, [[0, 1], [2, 3]])
    deployment.wait_for_expected_state(events)

    def list_stored_couriers():
        return [name for name in courier_ids.values() if name in deployment.dump_redis_keys()]

    assert list_stored_couriers() == list(courier_ids.values())
    status, output = run_command(deployment, capsys, "erase", "erased-first")
    assert status == 0 and "retention" in output and list_stored_couriers() == ["erased-second", "not-erased"]
    for worker in workers:
        worker.stop(60)
    assert run_command(deployment, capsys, "erase", "erased-second")[0] == 0 and list_stored_couriers() == [
        "not-erased"
    ]
    assert run_command(deployment, capsys, "recover", "--rebuild")[0] == 0
    deployment.start_worker()
    wait_until(
        lambda: [(health["lag"], health["clock"]) for health in deployment.read_heartbeats()],
        [(0, START_MS + 5 * HOUR // 2)],
    )
    assert list_stored_couriers() == ["not-erased"]


def test_dead_letters_are_grouped_skipped_while_invalid_and_replayed_once_fixed(deployment, capsys, tmp_path):
    pings = [
        ("courier-pings", {"courier_id": f"c{index}", "ts": START_MS, "lat": 520.5, "lng": 13.4}) for index in range(3)
    ]
    deployment.send_events([*pings, ("order-events", b"\x1b[2J\xff")])
    deployment.start_worker()
    wait_until(lambda: len(deployment.read_topic("dead-letters")), 4)
    lines = run_command(deployment, capsys, "dead-letters")[1].splitlines()
    assert [line.split()[0] for line in lines] == ["3", "1"] and "`lat`" in lines[0]
    status, output = run_command(deployment, capsys, "dead-letters", "--replay")
    assert status == 1 and "sent again" not in output
    assert "\x1b" not in run_command(deployment, capsys, "dead-letters", "--show")[1]
    shown_lines = run_command(deployment, capsys, "dead-letters", "--reason", "lat", "--show")[1]
    (tmp_path / "fixed.jsonl").write_text(shown_lines.replace("520.5", "52.5"))
    status, output = run_command(deployment, capsys, "dead-letters", "--replay-file", str(tmp_path / "fixed.jsonl"))
    assert (status, output.split()) == (0, ["3", "sent", "again"])
    wait_until(lambda: [courier["lat"] for courier in deployment.read_online_values("courier")], [52.5] * 3)


def test_doctor_reports_each_fault_with_remediation_and_writes_nothing(apache_kafka, prefix, tmp_path, capsys):
    with RedisServer({"maxmemory": "100mb", "maxmemory-policy": "allkeys-lru"}) as redis:
        deployment = Deployment(apache_kafka, redis.url, prefix, tmp_path)
        for _ in range(2):
            assert f"{prefix}.courier-pings" in run_command(deployment, capsys, "doctor")[1].partition("missing")[2]
        deployment.create_topics()
        future_ms = round(time.time() * 1000) + 2 * HOUR
        pings = [
            ("courier-pings", {"courier_id": f"c{index}", "ts": future_ms, "lat": 1, "lng": 1}) for index in range(50)
        ]
        deployment.send_events([*pings, ("order-events", {"orderId": 1})], key_strategy="random")
        status, output = run_command(deployment, capsys, "doctor")
        assert status == 1 and not deployment.redis.dbsize()
    problems = re.findall(r"^(warn|FAIL) (.*)\n +-> ", output, re.MULTILINE)
    assert len(problems) == len(re.findall(r"^(warn|FAIL)", output, re.MULTILINE))
    failures = " ".join(text for level, text in problems if level == "FAIL")
    assert all(text in failures for text in ("ahead of the clock", "are invalid", "allkeys-lru"))
    assert all(text in output for text in ("courier's partition", "append-only", "no worker", "has no model"))


def test_mapped_topic_is_external_even_under_the_prefix(kafka, prefix, tmp_path):
    topic = f"{prefix}.gps"
    mapping = tmp_path / "fleet.toml"
    mapping.write_text(f'[pings]\ntopic = "{topic}"\n')
    settings = Settings(kafka=kafka, prefix=prefix, mapping=str(mapping))
    assert [topic in result.message for result in check_topics(settings) if result.level == "FAIL"] == [True]
    value = b64encode(json.dumps({"courier_id": "c", "ts": START_MS, "lat": 1, "lng": 1}).encode()).decode()
    (result,) = replay_dead_letters(settings, [DeadLetter(topic, 0, 0, "a reason", value)], allow_mapped_topics=False)
    assert "--into-own-topics" in result


def test_records_without_kafka_timestamp_show_only_future_skew():
    def get_check_levels(ts):
        event = SimpleNamespace(ts=ts)
        message = SimpleNamespace(timestamp=lambda: (0, -1))
        return [result.level for result in _check_clock_skew(Settings(), "pings", [(event, message)])]

    assert get_check_levels(START_MS) == []
    assert get_check_levels(get_wall_clock_ms()) == []
    assert get_check_levels(get_wall_clock_ms() + HOUR) == ["FAIL"]


def fetch_http(address, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_workers_on_one_host_serve_metrics_and_are_unready_without_redis(apache_kafka, prefix, tmp_path):
    options = {"metrics": f"127.0.0.1:{find_free_port()}", "log_format": "json", "partitions": 1}
    with RedisServer() as redis, Deployment(apache_kafka, redis.url, prefix, tmp_path, **options) as deployment:
        deployment.create_topics()
        worker = deployment.start_worker()
        deployment.start_worker()
        wait_until(lambda: sorted(health["shards"] for health in deployment.read_heartbeats()), [[], [0]])
        idle_address, active_address = (
            health["metrics"] for health in sorted(deployment.read_heartbeats(), key=lambda health: health["shards"])
        )
        deployment.send_events([*generate_events(6, 1500), ("order-events", b"{")])
        rules = Path(REPOSITORY_ROOT, "examples", "alerts.yml").read_text()
        # These have a sample only while something is wrong.
        conditional_metrics = {"curbcast_drifting_input", "curbcast_stalled_partition"}
        alert_metrics = set(re.findall(r"curbcast_\w+", rules)) - conditional_metrics
        wait_until(
            lambda: (
                alert_metrics
                - set(re.findall(r"^curbcast_\w+", fetch_http(active_address, "/metrics")[1], re.MULTILINE))
            ),
            set(),
        )
        for metric in conditional_metrics:
            assert f"# TYPE {metric} " in fetch_http(active_address, "/metrics")[1]
        wait_until(
            lambda: [fetch_http(address, "/readyz")[0] for address in (idle_address, active_address)], [200, 200]
        )
        redis.kill()
        wait_until(lambda: fetch_http(active_address, "/readyz")[0], 503)
        assert fetch_http(active_address, "/livez")[0] == fetch_http(active_address, "/metrics")[0] == 200
        assert all(json.loads(line)["message"] for line in worker.log_path.read_text().splitlines())


def test_stalled_worker_fails_liveness_and_readiness():
    health = WorkerStats()
    health.shards = [0]
    assert get_liveness_error(health) is None and get_readiness_error(health) is None
    health.last_loop_time_s = time.monotonic() - 600
    health.last_checkpoint_time_s = health.last_loop_time_s
    assert "has made no progress" in get_liveness_error(health) and "no checkpoint" in get_readiness_error(health)


def test_erase_covers_future_dated_events(deployment, capsys, tmp_path):
    now_ms = get_wall_clock_ms()

    def make_ping(courier_id, ahead_minutes):
        return "courier-pings", {"courier_id": courier_id, "ts": now_ms + ahead_minutes * MINUTE, **location}

    def export_couriers(directory):
        assert run_command(deployment, capsys, "export", "--out", str(directory))[0] == 0
        frames = [pl.read_parquet(path) for table in ("pings", "orders") for path in directory.glob(f"{table}/*")]
        return sorted(courier_id for frame in frames for courier_id in frame["courier_id"].drop_nulls())

    location = {"lat": 52.5, "lng": 13.4}
    assignment = {
        "type": "assigned",
        "order_id": "o",
        "courier_id": "erased-courier",
        "ts": now_ms + 5 * MINUTE,
        **location,
    }
    deployment.send_events([make_ping("erased-courier", 0), make_ping("kept", 0), ("order-events", assignment)])
    deployment.send_events([make_ping("erased-courier", 9), make_ping("erased-courier", 30)] * 4, key_strategy="random")
    workers = [deployment.start_worker(), deployment.start_worker()]
    wait_until(deployment.get_assigned_shards, [[0, 1], [2, 3]])
    deployment.wait_for_end_offsets()
    assert "erased-courier" in export_couriers(tmp_path / "earlier")

    assert run_command(deployment, capsys, "erase", "erased-courier")[0] == 0
    assert "erased-courier" not in deployment.dump_redis_keys()
    for worker in workers:
        worker.stop(60)
    # With this limit, the pings that were rejected as 30 minutes ahead are valid.
    deployment.options["max_future"] = "1h"
    assert export_couriers(tmp_path / "earlier") == export_couriers(tmp_path / "later") == ["kept"]
    assert "4  skipped: its courier was erased" in run_command(deployment, capsys, "dead-letters", "--replay")[1]
    assert run_command(deployment, capsys, "recover", "--rebuild")[0] == 0
    deployment.send_events([make_ping("published-last", 0)])
    deployment.start_worker()
    wait_until(lambda: len(deployment.read_online_values("courier")), 2)
    deployment.wait_for_end_offsets()
    assert "erased-courier" not in deployment.dump_redis_keys()

    now_ms = get_wall_clock_ms()
    deployment.send_events([make_ping("erased-courier", 0)])
    wait_until(lambda: deployment.redis.exists(deployment.settings.key("courier:erased-courier")), 1)
    assert run_command(deployment, capsys, "erase", "kept")[0] == 0
    for _ in range(2):
        assert export_couriers(tmp_path / "earlier") == ["erased-courier", "published-last"]


def test_erase_removes_trajectories_that_the_running_worker_does_not_use(kafka, redis_url, prefix, tmp_path, capsys):
    assignment = {
        "type": "assigned",
        "order_id": "o",
        "courier_id": "erased-courier",
        "ts": START_MS,
        "lat": 52.5,
        "lng": 13.4,
    }
    pings = [
        {"courier_id": "erased-courier", "ts": START_MS + index * 5000, "lat": 52.5, "lng": 13.4}
        for index in range(200)
    ]
    with Deployment(kafka, redis_url, prefix, tmp_path) as deployment:
        deployment.create_topics()
        deployment.send_events([("order-events", assignment), *(("courier-pings", ping) for ping in pings)])
        worker = deployment.start_worker()
        deployment.wait_for_end_offsets()
        worker.stop(60)
        deployment.options["predict"] = "od-demand"
        worker = deployment.start_worker()
        wait_until(deployment.get_assigned_shards, [[0, 1, 2, 3]])
        assert "parking-pages" in deployment.dump_redis_keys()
        assert run_command(deployment, capsys, "erase", "erased-courier")[0] == 0
        assert "erased-courier" not in deployment.dump_redis_keys()
        assert worker.read_log_tail(100).count("serving shards") == 1
