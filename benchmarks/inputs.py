"""Measures decoding, reading history files and publishing. Rates are per second of CPU time.

python -m benchmarks.inputs [--pings N]
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from msgspec.structs import replace

from curbcast.local.broker import DEFAULT_PARTITION_COUNT, BuiltInBroker
from curbcast.schemas.decoding import TopicDecoder
from curbcast.schemas.decoding.schema_registry import RegistryDeserializer
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.mapping import parse_table_mappings
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths, read_history
from curbcast.streams.kafka.clients import CheckedProducer, make_producer
from curbcast.streams.kafka.topics import ensure_topics
from curbcast.streams.source.fetcher import PartitionFetcher
from curbcast.transfer.publishing import publish_batches
from tests.schemas.registry_mock import MockRegistry

type Record = dict[str, Any]

_NATIVE_MAPPING = "[pings]"
# For each record format: its mapping file, and a function that converts a native ping to it. The first is the baseline.
_RECORD_FORMATS: dict[str, tuple[str, Callable[[Record], Record]]] = {
    "native": (_NATIVE_MAPPING, lambda ping: ping),
    "integer ids": (_NATIVE_MAPPING, lambda ping: ping | {"courier_id": int(ping["courier_id"].removeprefix("c"))}),
    "epoch seconds": (_NATIVE_MAPPING, lambda ping: ping | {"ts": ping["ts"] / 1000}),
    "ISO 8601": (
        _NATIVE_MAPPING,
        lambda ping: ping | {"ts": datetime.fromtimestamp(ping["ts"] / 1000, UTC).isoformat()},
    ),
    "renamed": (
        '[pings.fields]\ncourier_id = "driver"\nts = "at"\nspeed_mps = { from = "kmh", unit = "km/h" }',
        lambda ping: {
            "driver": ping["courier_id"],
            "at": ping["ts"],
            "lat": ping["lat"],
            "lng": ping["lng"],
            "kmh": ping["speed_mps"],
        },
    ),
    "nested, GeoJSON": (
        '[pings.fields]\ncourier_id = "driver.id"\npoint = { from = "at", format = "geojson" }',
        lambda ping: {
            "driver": {"id": ping["courier_id"]},
            "ts": ping["ts"],
            "at": {"type": "Point", "coordinates": [ping["lng"], ping["lat"]]},
        },
    ),
    "Debezium": ('[pings]\nenvelope = "debezium"', lambda ping: {"before": None, "after": ping, "op": "c"}),
}
_AVRO_SCHEMA = {
    "type": "record",
    "name": "Ping",
    "fields": [
        {"name": "courier_id", "type": "string"},
        {"name": "ts", "type": "long"},
        {"name": "lat", "type": "double"},
        {"name": "lng", "type": "double"},
        {"name": "speed_mps", "type": ["null", "double"]},
    ],
}
# The built-in broker retains 5 MB of each partition.
_MAX_BROKER_RECORD_COUNT = 100_000
_BATCH_SIZE = 1000
_CONSUME_REPEAT_COUNT = 3
_COURIER_COUNT = 5000
_START_MS = 1_700_000_000_000
_CONSUME_TIMEOUT_S = 120


def generate_pings(ping_count: int) -> pl.DataFrame:
    rng = random.Random(0)
    rows = []
    for index in range(ping_count):
        lat = round(52 + rng.random(), 6)
        lng = round(13 + rng.random(), 6)
        rows.append((f"c{index % _COURIER_COUNT}", _START_MS + 2 * index, lat, lng, 3.5))
    return pl.DataFrame(rows, schema=["courier_id", "ts", "lat", "lng", "speed_mps"], orient="row")


def measure_min_cpu_seconds(function: Callable[[], object], repeat_count: int) -> float:
    durations_s = []
    for _ in range(repeat_count):
        cpu_start_s = time.process_time()
        function()
        durations_s.append(time.process_time() - cpu_start_s)
    return min(durations_s)


def measure_in_turns(functions: Mapping[str, Callable[[], object]], repeat_count: int) -> dict[str, float]:
    """Returns the least CPU seconds of each of `functions`. They alternate, so that a busy period affects all alike."""
    rounds = [
        {name: measure_min_cpu_seconds(function, repeat_count=1) for name, function in functions.items()}
        for _ in range(repeat_count)
    ]
    return {name: min(durations_s[name] for durations_s in rounds) for name in functions}


def consume_and_decode(settings: Settings, decoder: TopicDecoder, event_count: int) -> None:
    """Fetches `event_count` pings from the topic of `decoder` and decodes them to rows, as a worker's reader does."""
    interner = CourierInterner()
    with closing(PartitionFetcher(settings, [decoder.topic])) as fetcher:
        fetcher.assign_partitions([(decoder.topic, index, 0, None) for index in range(DEFAULT_PARTITION_COUNT)])
        remaining_count = event_count
        deadline = time.monotonic() + _CONSUME_TIMEOUT_S
        while remaining_count:
            assert time.monotonic() < deadline, f"{remaining_count} records of {decoder.topic} were not decoded"
            for records in fetcher.fetch_batches(0.1):
                decoded = decoder.decode_pings(records.read_values(), records.get_key, records.get_timestamps, interner)
                remaining_count -= len(decoded.events)


def iter_encoded_formats(pings: list[Record], registry: MockRegistry) -> Iterator[tuple[str, str, list[bytes]]]:
    """Yields each record format's name, its mapping file and `pings` in that format."""
    for name, (mapping, convert_ping) in _RECORD_FORMATS.items():
        yield name, mapping, [json.dumps(convert_ping(ping), separators=(",", ":")).encode() for ping in pings]
    yield "Avro", _NATIVE_MAPPING, list(map(registry.build_avro_writer(_AVRO_SCHEMA), pings))


def report_decoding_rates(pings: list[Record], settings: Settings, registry: MockRegistry) -> None:
    """Prints the rates of each record format, and in parentheses their ratios to the native format's."""
    decode_runs = {}
    consume_runs = {}
    for format_index, (name, mapping, values) in enumerate(iter_encoded_formats(pings, registry)):
        format_settings = replace(settings, schema_registry=registry.url) if name == "Avro" else settings
        deserializer = RegistryDeserializer(format_settings) if format_settings.schema_registry else None
        table_mapping = parse_table_mappings(mapping, settings, name)["pings"]
        decoder = TopicDecoder(table_mapping, f"format-{format_index}", deserializer)
        producer = CheckedProducer(settings, linger_ms=100)
        producer.send_records(
            decoder.topic, ((value, str(index % _COURIER_COUNT)) for index, value in enumerate(values))
        )
        producer.flush()
        batch = values[:_BATCH_SIZE]
        decode_runs[name] = partial(decoder.decode_pings, batch, lambda _: None, None, CourierInterner())
        consume_runs[name] = partial(consume_and_decode, format_settings, decoder, len(values))
    decode_times_s = measure_in_turns(decode_runs, repeat_count=30)
    consume_times_s = measure_in_turns(consume_runs, repeat_count=_CONSUME_REPEAT_COUNT)
    for name, decode_s in decode_times_s.items():
        consume_s = consume_times_s[name]
        print(
            f"{name:16} decode {len(batch) / decode_s:11,.0f}/s ({decode_times_s['native'] / decode_s:.2f})"
            f"   consume and decode {len(pings) / consume_s:9,.0f}/s ({consume_times_s['native'] / consume_s:.2f})"
        )


def report_reading_rates(pings: pl.DataFrame, directory: Path) -> None:
    """Writes `pings` into `directory`, in one file named after each file format, and prints the rate of reading it."""

    def read_all_pings(path: Path) -> None:
        assert sum(len(batch.pings) for batch in read_history(TablePaths(pings=[path]), Settings())) == len(pings)

    table = pings.with_columns(pl.col("ts").cast(pl.Datetime("ms")))
    table.write_parquet(directory / "Parquet")
    table.write_csv(directory / "CSV")
    table.write_csv(directory / "CSV, German", separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M:%S")
    table.write_ndjson(directory / "JSON Lines")
    for path in sorted(directory.iterdir()):
        cpu_s = measure_min_cpu_seconds(partial(read_all_pings, path), repeat_count=1)
        print(f"{path.name:16} read   {len(pings) / cpu_s:11,.0f}/s")


def report_publishing_rate(pings: pl.DataFrame, parquet_path: Path, settings: Settings) -> None:
    """Prints the rate of publishing `parquet_path`, and its ratio to a producer loop over the pre-encoded `pings`."""
    ensure_topics(settings, [PINGS_TOPIC])
    records = list(zip(pings.write_ndjson().encode().splitlines(), pings["courier_id"], strict=True))

    def publish_encoded_records() -> None:
        producer = make_producer(settings, queue_buffering_max_messages=0)
        topic = settings.topic(PINGS_TOPIC)
        for value, key in records:
            producer.produce(topic, value, key)
        producer.flush()

    def publish_file() -> None:
        publish_batches(read_history(TablePaths(pings=[parquet_path]), settings), settings)

    baseline_s = measure_min_cpu_seconds(publish_encoded_records, repeat_count=2)
    publish_s = measure_min_cpu_seconds(publish_file, repeat_count=2)
    print(
        f"publish from Parquet {len(pings) / publish_s:,.0f}/s "
        f"({baseline_s / publish_s:.2f} of a producer loop over pre-encoded records)"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pings", type=int, default=1_000_000)
    pings = generate_pings(parser.parse_args(argv).pings)
    with BuiltInBroker() as broker, MockRegistry() as registry, TemporaryDirectory() as directory:
        settings = Settings(kafka=broker.address)
        report_decoding_rates(pings.head(_MAX_BROKER_RECORD_COUNT).to_dicts(), settings, registry)
        report_reading_rates(pings.sample(fraction=1, shuffle=True, seed=0), Path(directory))
        report_publishing_rate(pings, Path(directory, "Parquet"), settings)


if __name__ == "__main__":
    main()
