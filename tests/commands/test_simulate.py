import time

import pytest
from confluent_kafka import Consumer, TopicPartition

from curbcast.cli import main
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths, read_history
from curbcast.simulator.pacing import pace_events
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.simulation import simulate_batches, simulate_events, simulate_windows
from curbcast.streams.source.wall_clock import get_wall_clock_ms


def flatten_batches(batches):
    batches = list(batches)
    return [ping for batch in batches for ping in batch.pings.list_pings()], [
        envelope.event for batch in batches for envelope in batch.envelopes
    ]


def count_records(address, prefix):
    consumer = Consumer({"bootstrap.servers": address, "group.id": prefix})
    topics = [topic for name, topic in consumer.list_topics(timeout=30).topics.items() if name.startswith(prefix)]
    partitions = [TopicPartition(topic.topic, number) for topic in topics for number in topic.partitions]
    try:
        return sum(consumer.get_watermark_offsets(partition, 30)[1] for partition in partitions)
    finally:
        consumer.close()


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_tables_read_back_as_the_simulated_events(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr("curbcast.simulator.tables._ROWS_PER_PART", 100)
    assert main(["simulate", "--out", str(tmp_path), "--format", file_format, "--days", "0.2", "--couriers", "9"]) == 0
    names = ("pings", "orders", "trips", "reports")
    assert {path.name for path in tmp_path.iterdir()} == {"zones.geojson", *(f"{name}.{file_format}" for name in names)}
    tables = TablePaths(**{name: [str(tmp_path / f"{name}.{file_format}")] for name in names})
    assert flatten_batches(read_history(tables, Settings())) == flatten_batches(
        simulate_batches(Scenario(days=0.2, couriers=9))
    )


def test_past_simulation_is_published_completely(kafka, prefix, capsys):
    city_arguments = ["--start", "2024-03-04", "--days", "0.1", "--couriers", "9"]
    assert main(["simulate", *city_arguments, "--kafka", kafka, "--prefix", prefix]) == 0
    expected = len(list(simulate_events(Scenario(start=1_709_510_400_000, days=0.1, couriers=9))))
    assert count_records(kafka, prefix) == expected
    assert f"{expected:,}" in capsys.readouterr().out


def test_rate_sets_events_per_second(kafka, prefix):
    one_minute_arguments = ["--start", "2024-03-04", "--days", str(1 / 1440)]
    assert main(["simulate", "--rate", "100", *one_minute_arguments, "--kafka", kafka, "--prefix", prefix]) == 0
    assert count_records(kafka, prefix) == pytest.approx(6000, rel=0.03)


@pytest.mark.parametrize("speed", [None, 20])
def test_pacing_releases_no_event_early(speed):
    scenario = Scenario(start=get_wall_clock_ms() - 2000, days=2.5 / 86_400, couriers=200, ping_s=1)
    released_events = []
    for events in pace_events(simulate_windows(scenario), scenario.start, speed):
        assert all(event.ts <= time.time() * 1000 for event in events)
        released_events += events
    assert released_events == list(simulate_events(scenario))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "city", "--rate", "5"], "--rate is for Kafka"),
        (["--format", "csv"], "--format needs --out"),
        (["--speed", "2"], "--start in the past"),
        (["--slowdown", "2"], "--slowdown-at"),
        (["--rate", "5", "--couriers", "3"], "--rate chooses"),
    ],
)
def test_conflicting_options_are_rejected(options, cause, capsys, kafka):
    assert main(["simulate", *options, "--kafka", kafka]) == 1
    assert cause in capsys.readouterr().err
