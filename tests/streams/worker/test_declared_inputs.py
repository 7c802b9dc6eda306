"""Extra fields and declared sources on a live worker, through the client, `publish`, `export` and `doctor`."""

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.client import BadRecord, Client, OrderEvent, Ping, SourceEvent, build_extras
from curbcast.operations.record_checks import check_records
from curbcast.schemas.internal import ErasureRequest
from curbcast.schemas.tables import TablePaths, read_history
from curbcast.streams.kafka.control_topic import send_control_records
from curbcast.streams.kafka.topics import ensure_topics
from tests.harness.deployment import Deployment, wait_until
from tests.schemas.helpers import collect_sorted_events, write_features_file, write_input_file

TS = 1_717_401_600_000
EXTRAS = build_extras({"vehicle_type": "tandem", "item_count": 3.0, "note": None})


@pytest.fixture
def deployment(kafka, redis_url, prefix, tmp_path):
    features = write_features_file(tmp_path)
    with Deployment(kafka, redis_url, prefix, tmp_path, features=features, predict="pickup-eta") as deployment:
        yield deployment


def run_command(deployment, *arguments):
    assert main([*map(str, arguments), *deployment.build_cli_arguments()]) == 0


def send_values(deployment, topic, *values):
    producer = deployment.make_producer()
    for value in values:
        producer.produce(deployment.settings.topic(topic), value)
    assert producer.flush(60) == 0


def test_published_events_are_exported_unchanged_and_erased(deployment, tmp_path, capsys):
    events = [
        Ping("c", TS, 52.5, 13.4, extras=EXTRAS),
        OrderEvent("assigned", "o", TS + 1, "c", 52.5, 13.4, extras=EXTRAS),
        OrderEvent("picked_up", "o", TS + 2, "c"),
        SourceEvent(TS + 3, "first", EXTRAS, "weather"),
    ]
    with Client(deployment.settings) as client:
        client.publish(events)
        with pytest.raises(BadRecord, match="`source` 'traffic' is not declared"):
            client.publish(SourceEvent(TS, source="traffic"))
        with pytest.raises(BadRecord, match="`extras` has the built-in field `lat`"):
            client.publish(Ping("c", TS, 52.5, 13.4, extras={"lat": 1}))
    weather = write_input_file(tmp_path, f"ts,item_count\n{TS + 4},1.5\n", "weather.csv")
    pings = write_input_file(tmp_path, f"courier_id,ts,lat,lng,vehicle_type\nd,{TS + 5},52.5,13.4,van\n")
    run_command(deployment, "publish", "--source", f"weather={weather}", "--pings", pings)
    events.append(SourceEvent(TS + 4, None, (("item_count", 1.5),), "weather"))
    events.append(Ping("d", TS + 5, 52.5, 13.4, extras=(("vehicle_type", "van"),)))

    directory = tmp_path / "export"
    run_command(deployment, "export", "--out", directory)
    assert f"--source weather={directory / 'weather'}" in capsys.readouterr().out
    sources = {"weather": [directory / "weather"]}
    tables = TablePaths(pings=[directory / "pings"], orders=[directory / "orders"], sources=sources)
    assert collect_sorted_events(read_history(tables, deployment.settings)) == events

    # This export has no `features` file, and must still clear the columns that the first one wrote.
    send_control_records(deployment.settings, [ErasureRequest("c", TS + 10)])
    del deployment.options["features"]
    run_command(deployment, "export", "--out", directory)
    assert pl.read_parquet(directory / "orders")["vehicle_type"].to_list() == [None]
    assert pl.read_parquet(directory / "pings")["vehicle_type"].to_list() == ["van"]


def test_a_worker_runs_without_a_missing_source_and_reads_it_once_it_appears(deployment, tmp_path):
    mapping = f'[weather]\ntopic = "{deployment.settings.topic("own-weather")}"'
    deployment.options["mapping"] = str(write_input_file(tmp_path, mapping, "mapping.toml"))
    deployment.create_topics()
    with Client(deployment.settings) as client:
        client.publish(Ping("c", TS, 52.5, 13.4, extras={"item_count": "many", "vehicle_type": "van"}))
        client.publish(OrderEvent("assigned", "o", TS + 1, "c", 52.5, 13.4, extras={"item_count": [1]}))
    worker = deployment.start_worker()
    wait_until(lambda: list(deployment.read_promise_ids()), ["o"])
    assert "own-weather of a declared source is missing" in worker.read_log_tail()
    expected_counts = {"invalid values of pings.item_count": 1, "invalid values of orders.item_count": 1}
    wait_until(lambda: [heartbeat["counts"] for heartbeat in deployment.read_heartbeats()], [expected_counts])
    assert any("1 invalid values of orders.item_count" in str(result) for result in check_records(deployment.settings))

    ensure_topics(deployment.settings, ["own-weather"])
    send_values(deployment, "own-weather", f'{{"ts": {TS}, "id": "reading-1"}}', '{"item_count": 1}')
    wait_until(lambda: [letter["reason"] for letter in deployment.read_topic("dead-letters")], ["`ts` is required"])
    wait_until(lambda: "reading-1" in deployment.dump_redis_keys())
