"""Extra fields and declared sources, as topics and files give them."""

import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curbcast.schemas.batch import get_history_start_ms
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import SourceEvent
from curbcast.schemas.extra_values import build_extras
from curbcast.schemas.mapping.inference import infer_mapping
from curbcast.schemas.ping_columns import CourierInterner, build_ping_columns
from curbcast.schemas.settings import DAY, Settings
from curbcast.schemas.tables import TablePaths, read_history
from tests.schemas.helpers import build_decoder, decode_records, read_table, write_features_file, write_input_file

TS = 1_717_401_600_000
POINT = {"lat": 52.5, "lng": 13.4}
RECORDS = {
    "pings": {"courier_id": "c", "ts": TS, **POINT},
    "orders": {"type": "assigned", "order_id": "o", "courier_id": "c", "ts": TS, **POINT},
    "trips": {"request_id": "r", "ts": TS, "origin_zone": "a", "dest_zone": "b"},
    "weather": {"ts": TS},
}
VALUES = {"item_count": 3, "vehicle_type": "bike"}
EXTRAS = (("item_count", 3.0), ("vehicle_type", "bike"))
# The field, a JSON value, the result, and whether the value is invalid.
CONVERSIONS = [
    ("item_count", '"2.5"', 2.5, False),
    ("item_count", "0", 0.0, False),
    ("item_count", "null", None, False),
    ("item_count", "NaN", None, False),
    ("item_count", '""', None, False),
    ("item_count", '"many"', None, True),
    ("item_count", "true", None, True),
    ("item_count", "[1]", None, True),
    ("item_count", "1e300", None, True),
    ("item_count", "1e999", None, True),
    ("vehicle_type", '" Van "', "Van", False),
    ("vehicle_type", '"ve\\u0301lo"', "v\u00e9lo", False),
    ("vehicle_type", "7", "7", False),
    ("vehicle_type", "7.0", "7", False),
    ("vehicle_type", "1.5", "1.5", False),
    ("vehicle_type", "true", "true", False),
    ("vehicle_type", '"True"', "true", False),
    ("vehicle_type", '"N/A"', None, False),
    ("vehicle_type", '{"a": 1}', None, True),
    ("vehicle_type", '"\\ud83d"', None, True),
    ("vehicle_type", f'"{"x" * 257}"', None, True),
]


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return write_features_file(tmp_path_factory.mktemp("features"))


def encode_record(table, index, name, json_value):
    """Return a distinct record of `table` with `VALUES`, in which the field `name` has the text `json_value`."""
    record = RECORDS[table] | VALUES | {"ts": TS + index, name: "?"}
    record |= {"order_id": f"o{index}", "request_id": f"r{index}"}
    return json.dumps(record).replace('"?"', json_value).encode()


@pytest.mark.parametrize("table", RECORDS)
def test_topics_and_files_convert_values_alike_and_keep_every_event(tmp_path, features, table):
    values = [encode_record(table, index, *conversion[:2]) for index, conversion in enumerate(CONVERSIONS)]
    expected = [build_extras(VALUES | {name: result}) for name, _, result, _ in CONVERSIONS]
    decoded = decode_records(build_decoder(table, features=features), values)
    assert [event.extras for event in decoded.events] == expected
    assert decoded.errors == []
    assert decoded.invalid_value_counts == {f"{table}.item_count": 5, f"{table}.vehicle_type": 3}
    events, report = read_table(tmp_path, table, b"\n".join(values), features=features)
    assert events == decoded.events
    assert report.invalid_value_counts.total() == 8
    assert any("treated as missing: `item_count` must be a number" in line for line in report.format_summary())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(table=st.sampled_from(list(RECORDS)), conversions=st.lists(st.sampled_from(CONVERSIONS), max_size=4))
def test_a_result_does_not_depend_on_the_batch(features, table, conversions):
    values = [encode_record(table, index, *conversion[:2]) for index, conversion in enumerate(conversions)]
    decoded = decode_records(build_decoder(table, features=features), values)
    expected = [build_extras(VALUES | {name: result}) for name, _, result, _ in conversions]
    assert [event.extras for event in decoded.events] == expected
    assert sum(decoded.invalid_value_counts.values()) == sum(is_invalid for *_, is_invalid in conversions)


def test_undeclared_fields_are_ignored():
    [event] = decode_records(build_decoder("orders"), [RECORDS["orders"] | VALUES | {"extras": {"a": 1}}]).events
    assert event.extras == ()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "json"])
def test_only_the_assignment_of_a_wide_row_has_extra_fields(tmp_path, features, suffix):
    row = {"order_id": "o", "courier_id": "c", **POINT, "assigned_at": TS, "picked_up_at": TS + 1000}
    rows = pl.DataFrame([row | {"Item Count": 3, "vehicleType": "bike"}])
    path = tmp_path / f"orders.{suffix}"
    getattr(rows, f"write_{suffix.replace('jsonl', 'ndjson')}")(path)
    events, _ = read_table(tmp_path, "orders", [path], features=features)
    assert [event.extras for event in events] == [EXTRAS, ()]
    decoder = build_decoder("orders", '[orders.fields]\nassigned_at = "assigned_at"', features=features)
    assert decode_records(decoder, [row | VALUES]).events == events


def test_a_mapping_reads_extra_fields_and_sources(tmp_path, features):
    mapping = """
        [sources.weather]
        skip = [{ field = "kind", is = "forecast" }]
        [sources.weather.fields]
        ts = { from = "time", unit = "s" }
        id = { join = ["station", "time"] }
        item_count = { from = "basket.size", null = [-1] }
        vehicle_type = { from = "mode", values = { B = "bike" } }
    """
    record = {"time": TS // 1000, "station": "s", "mode": "B", "kind": "actual"}
    records = [record | {"basket": {"size": 3}}, record | {"basket": {"size": -1}}, record | {"basket": "none"}]
    records.append(record | {"kind": "forecast"})
    expected = [SourceEvent(TS, f"s:{TS // 1000}", extras, "weather") for extras in (EXTRAS, EXTRAS[1:], EXTRAS[1:])]
    for text in (mapping, mapping.replace("sources.", "")):
        assert decode_records(build_decoder("weather", text, features=features), records).events == expected
    events, report = read_table(tmp_path, "weather", "\n".join(map(json.dumps, records)), mapping, features=features)
    assert events == expected
    assert report.format_summary()[0] == "--source weather: 4 rows: 1 used, 2 merged as duplicates, 1 skipped"
    with pytest.raises(CurbcastError, match=r"`sources\.weather`: the `features` file must declare"):
        build_decoder("orders", mapping)


def test_exploded_pings_take_extra_fields_from_the_element_or_the_record(tmp_path, features):
    fixes = [{"ts": TS, **POINT, "item_count": 3}, {"ts": TS + 1, **POINT}]
    record = {"courier_id": "c", "vehicle_type": "bike", "fixes": fixes}
    mapping = '[pings]\nexplode = "fixes"'
    pings = decode_records(build_decoder("pings", mapping, features=features), [record]).events
    assert [ping.extras for ping in pings] == [EXTRAS, EXTRAS[1:]]
    assert read_table(tmp_path, "pings", json.dumps(record), mapping, features=features)[0] == pings


def test_an_extra_field_does_not_change_how_another_column_is_read(tmp_path, features):
    content = f"courier_id;ts;lat;lng;accuracy_m;item_count\nc;{TS};52.5;13.4;1.234;2,5\n"
    [ping], report = read_table(tmp_path, "pings", content, features=features)
    assert (ping.accuracy_m, ping.extras) == (1.234, (("item_count", 2.5),))
    assert report.notes == [f"{tmp_path / 'table.csv'} has no column for `vehicle_type`"]


def test_a_proposal_maps_declared_fields():
    records = [{"timestamp": TS + index, "station_id": "s", "order": {"itemCount": index}} for index in range(5)]
    lines = infer_mapping("weather", records, extra_names=list(VALUES)).splitlines()
    assert lines[3:] == [
        'ts = "timestamp"',
        'item_count = "order.itemCount"',
        '# vehicle_type = "?"  # declared, and not found',
        "# Not used: station_id",
    ]


def test_a_source_is_merged_by_time_and_does_not_extend_the_history(tmp_path, features):
    orders = write_input_file(tmp_path, json.dumps(RECORDS["orders"]), "orders.jsonl")
    weather = write_input_file(tmp_path, f"ts,item_count\n{TS + DAY},2\n{TS},1\n{TS - DAY},0\n")
    tables = TablePaths(orders=[orders], sources={"weather": [weather]})
    batches = list(read_history(tables, Settings(features=features)))
    events = [envelope.event for batch in batches for envelope in batch.envelopes]
    assert [dict(event.extras).get("item_count") for event in events] == [0, 1, None, 2]
    assert next(filter(None, map(get_history_start_ms, batches))) == TS
    assert batches[-1].watermark_ms == TS + 1
    with pytest.raises(CurbcastError, match="'weather' is not a source that the `features` file declares"):
        list(read_history(tables, Settings()))


def test_categories_of_pings_survive_a_new_interner(features):
    records = [RECORDS["pings"] | VALUES, RECORDS["pings"] | {"courier_id": "d"}]
    pings = decode_records(build_decoder("pings", features=features), records).events
    layout = build_ping_columns(pings).extra_layout
    old_interner = CourierInterner(layout)
    new_interner = CourierInterner(layout)
    new_interner.intern_ids(["x", "y", "z"])
    rows = new_interner.convert_rows(old_interner.pack_pings(pings), old_interner.courier_ids)
    assert new_interner.unpack_rows(rows).list_pings() == pings
