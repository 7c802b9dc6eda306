"""Helpers that run records through a topic decoder, and files through the history reader."""

import json
from collections import Counter
from datetime import datetime

import msgspec
from msgspec.structs import astuple

from curbcast.schemas.catalog import TABLE_NAMES
from curbcast.schemas.decoding import TopicDecoder
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.mapping import build_native_mappings, parse_table_mappings
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths
from curbcast.schemas.tables.reader import HistoryReader

WEATHER_FEATURES = """
[sources.weather]
fields = { rain_mm = "number" }

[views.weather]
source = "weather"
aggregations = [
  { name = "rain_mm", function = "last", field = "rain_mm", window = "3h" },
  { name = "rain_sum_mm", function = "sum", field = "rain_mm", window = "3h" },
]
"""


def parse_iso_ms(text):
    """Convert `text`, which must have a UTC offset, to epoch milliseconds without using the code under test."""
    return round(datetime.fromisoformat(text).timestamp() * 1000)


def build_decoder(table, mapping=None, **setting_values):
    """Return a decoder for `table` under the TOML text `mapping`, or under the native mapping."""
    settings = Settings(**setting_values)
    table_mappings = parse_table_mappings(mapping, settings, "test") if mapping else build_native_mappings(settings)
    return TopicDecoder(table_mappings[table], "topic")


def decode_records(decoder, records, keys=None):
    """Decode `records`, each a dict, bytes or None, as one batch."""
    values = [json.dumps(record).encode() if isinstance(record, dict) else record for record in records]
    decoded = decoder.decode_values(values, lambda index: keys[index] if keys else None)
    if decoder.canonical_topic == PINGS_TOPIC:
        interner = CourierInterner(tuple((field.name, field.kind == "id") for field in decoder.extra_fields))
        as_rows = decoder.decode_pings(values, lambda index: keys[index] if keys else None, None, interner)
        as_rows.events = interner.unpack_rows(as_rows.events).list_pings()
        assert as_rows == decoded
    for event in decoded.events:
        # Events reach the scoring process as MessagePack, so one that fails this round trip would block its partition.
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=type(event)) == event
    return decoded


def write_input_file(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_features_file(directory):
    """Write a `features` file with extra fields on every table and the source `weather`, and return its path."""
    fields = 'item_count = "number"\nvehicle_type = "category"\n'
    tables = ("fields.orders", "fields.trips", "fields.pings", "sources.weather.fields")
    return str(write_input_file(directory, "".join(f"[{table}]\n{fields}" for table in tables), "features.toml"))


def collect_sorted_events(batches):
    events = []
    for batch in batches:
        events += batch.pings.list_pings()
        events += [envelope.event for envelope in batch.envelopes]
    return sorted(events, key=lambda event: event.ts)


def to_multiset(events):
    return Counter(map(astuple, events))


def read_table(directory, table, content, mapping=None, until=None, dates=None, **setting_values):
    """Return the events and the ingestion report of `content`: a file's text or bytes, or a list of paths.

    `mapping` is TOML text or the name of a built-in mapping.
    """
    if mapping and "\n" in mapping:
        mapping = str(write_input_file(directory, mapping, "mapping.toml"))
    paths = content if isinstance(content, list) else [write_input_file(directory, content)]
    tables = TablePaths(**({table: paths} if table in TABLE_NAMES else {"sources": {table: paths}}), dates=dates)
    settings = Settings(mapping=mapping, **setting_values)
    with HistoryReader(tables, settings, until=until, bad_rows_path=directory / "bad.jsonl") as history:
        report = history.ingestion_reports[table]
        excluded_count = report.after_cutoff_count + report.skipped_counts.total() + report.invalid_counts.total()
        assert report.row_count == report.used_count + report.duplicate_count + excluded_count
        return collect_sorted_events(history.iter_batches()), report


def read_bad_rows(directory):
    return [json.loads(line) for line in (directory / "bad.jsonl").read_bytes().splitlines()]
