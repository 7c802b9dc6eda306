"""Batching of history tables: event order, the `until` cutoff, and the intervals of OD counts."""

import random
from itertools import pairwise

import polars as pl
import pytest

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import OrderEvent, Ping, RideEvent
from curbcast.schemas.settings import HOUR, Settings
from curbcast.schemas.tables import TablePaths, external_sort, parse_time, read_history, table_file
from tests.schemas.helpers import (
    collect_sorted_events,
    parse_iso_ms,
    read_bad_rows,
    read_table,
    to_multiset,
    write_input_file,
)

START_MS = parse_iso_ms("2024-06-03T08:00Z")
ORDERS_HEADER = "order_id,courier_id,assigned_at,lat,lng,picked_up_at\n"
COUNTS_HEADER = "interval_start,origin_zone,dest_zone,count\n"


def test_equal_timestamps_are_ordered_by_event_type_then_id(tmp_path):
    tables = TablePaths(
        pings=[write_input_file(tmp_path, f"courier_id,ts,lat,lng\nb,{START_MS},1,2\na,{START_MS},1,2\n", "p")],
        orders=[
            write_input_file(tmp_path, f"{ORDERS_HEADER}3,c,{START_MS},1,2,\n1,c,{START_MS},1,2,{START_MS}\n", "o")
        ],
        trips=[
            write_input_file(
                tmp_path,
                f"request_id,requested_at,origin_zone,dest_zone,completed_at\n2,{START_MS},a,b,{START_MS}\n",
                "t",
            )
        ],
        reports=[write_input_file(tmp_path, f"report_id,ts,lat,lng,answer\n9,{START_MS},1,2,Easy\n", "r")],
    )
    [batch] = read_history(tables, Settings())
    assert [ping.courier_id for ping in batch.pings.list_pings()] == ["a", "b"] and batch.watermark_ms == START_MS + 1
    types_and_ids = [(getattr(envelope.event, "type", "report"), envelope.sort_key[2]) for envelope in batch.envelopes]
    assert types_and_ids == [
        ("report", "9"),
        ("assigned", "1"),
        ("requested", "2"),
        ("assigned", "3"),
        ("picked_up", "1"),
        ("completed", "2"),
    ]


@pytest.mark.parametrize("until", [None, START_MS + 700])
@pytest.mark.parametrize("run_rows", [900, 10**6])
def test_unsorted_tables_are_sorted_with_and_without_spilling(tmp_path, monkeypatch, until, run_rows):
    for name, size in {"RUN_ROWS": run_rows, "BLOCK_ROWS": 200, "WINDOW_ROWS": 700}.items():
        monkeypatch.setattr(external_sort, name, size)
    monkeypatch.setattr(table_file, "CHUNK_ROWS", 1000)
    rng = random.Random(1)
    pings = [
        Ping(f"c{index}", START_MS + rng.randrange(1000), 1, 2, 3.0 if index > 4000 else None) for index in range(5000)
    ]
    orders = [
        (f"o{index}", "c", START_MS + rng.randrange(1000), 1, 2, START_MS + rng.randrange(1200))
        for index in range(3000)
    ]
    rows = [(ping.courier_id, ping.ts, 1, 2, ping.speed_mps) for ping in pings]
    pl.DataFrame(rows, Ping.__struct_fields__[:5], orient="row", infer_schema_length=None).write_parquet(tmp_path / "p")
    pl.DataFrame(orders, ORDERS_HEADER.strip().split(","), orient="row").write_parquet(tmp_path / "o")
    batches = list(read_history(TablePaths(pings=[tmp_path / "p"], orders=[tmp_path / "o"]), Settings(), until))

    expected = pings + [
        OrderEvent("assigned", order_id, assigned_at, "c", 1, 2) for order_id, _, assigned_at, *_ in orders
    ]
    expected += [OrderEvent("picked_up", order_id, picked_up_at, "c") for order_id, *_, picked_up_at in orders]
    expected = [event for event in expected if until is None or event.ts < until]
    assert to_multiset(collect_sorted_events(batches)) == to_multiset(expected)
    ping_keys = [(ping.ts, ping.courier_id) for batch in batches for ping in batch.pings.list_pings()]
    sort_keys = [envelope.sort_key for batch in batches for envelope in batch.envelopes]
    assert ping_keys == sorted(ping_keys) and sort_keys == sorted(sort_keys) and len(batches) > 1
    for batch, next_batch in pairwise(batches):
        assert collect_sorted_events([batch])[-1].ts < batch.watermark_ms <= collect_sorted_events([next_batch])[0].ts
    assert batches[-1].watermark_ms == max(event.ts for event in expected) + 1


def test_row_without_assignment_time_may_have_only_outcome_fields(tmp_path):
    events, _ = read_table(
        tmp_path,
        "orders",
        f"{ORDERS_HEADER}1,c,{START_MS},1,2,\n1,d,,,,{START_MS + 1}\n2,c,,1,2,{START_MS}\n3,c,{START_MS},0,0,\n",
    )
    assert events == [OrderEvent("assigned", "1", START_MS, "c", 1, 2), OrderEvent("picked_up", "1", START_MS + 1, "d")]
    assert [row["reason"][:25] for row in read_bad_rows(tmp_path)] == [
        "`assigned_at` is required",
        "`lat`, `lng` must be a re",
    ]


def test_trip_in_repeated_dst_hour_ends_after_it_starts(tmp_path):
    table = "request_id,requested_at,origin_zone,dest_zone,completed_at\n1,2023-11-05 01:50,a,b,2023-11-05 01:10\n"
    events, _ = read_table(tmp_path, "trips", table, timezone="America/Chicago")
    assert events[1] == RideEvent("1", events[0].ts + HOUR // 3, "completed")


def read_od_counts(directory, rows, **options):
    """Return each interval's start, the time at which it is known, and its counts by zone pair."""
    events, _ = read_table(directory, "od_counts", COUNTS_HEADER + "\n".join(rows), **options)
    intervals = []
    for event in events:
        pairs = zip(event.origins, event.dests, event.counts, strict=True)
        counts = {event.zones[origin] + event.zones[dest]: count for origin, dest, count in pairs}
        intervals.append((event.interval_start, event.ts + 1, counts))
    return intervals


def test_finer_counts_are_summed_and_emitted_at_interval_end(tmp_path):
    rows = [
        "2024-06-03 14:00,b,a,1",
        "2024-06-03 13:45,a,b,2",
        "2024-06-03 13:00,a,b,3",
        '2024-06-03 13:15,c,a,"1,200"',
    ]
    start = parse_iso_ms("2024-06-03T07:30Z")
    first = (start, start + HOUR, {"ab": 5, "ca": 1200})
    assert read_od_counts(tmp_path, rows, timezone="Asia/Kolkata") == [
        first,
        (start + HOUR, start + 2 * HOUR, {"ba": 1}),
    ]
    assert read_od_counts(tmp_path, rows, timezone="Asia/Kolkata", until=start + HOUR) == [first]
    assert read_od_counts(tmp_path, rows, timezone="Asia/Kolkata", until=start + HOUR - 1) == []


def test_dst_transitions_preserve_total_counts(tmp_path):
    rows = ["2023-11-05 01:00,a,b,7", "2024-03-10 02:00,a,b,1", "2024-03-10 03:00,a,b,10"]
    autumn = parse_iso_ms("2023-11-05T06:00Z")
    spring = parse_iso_ms("2024-03-10T08:00Z")
    assert read_od_counts(tmp_path, rows, timezone="America/Chicago") == [
        (autumn, autumn + 2 * HOUR, {"ab": 4}),
        (autumn + HOUR, autumn + 2 * HOUR, {"ab": 3}),
        (spring, spring + HOUR, {"ab": 11}),
    ]


@pytest.mark.parametrize(
    ("starts", "settings", "message"),
    [
        ([f"2024-06-03 0{hour}:00" for hour in range(4)], {"interval": "15m"}, "rows of 60 minutes"),
        ([f"2024-06-0{day}" for day in range(1, 5)], {}, "rows of a day or more"),
        ([f"2024-06-03T0{hour}:00Z" for hour in range(4)], {"timezone": "Asia/Kolkata"}, "05:30:00 in Asia/Kolkata"),
    ],
)
def test_counts_that_do_not_fit_the_interval_are_refused(tmp_path, starts, settings, message):
    with pytest.raises(CurbcastError, match=message):
        read_od_counts(tmp_path, [f"{start},a,b,1" for start in starts], **settings)


def test_option_times_are_parsed_in_the_configured_timezone():
    settings = Settings(timezone="Asia/Kolkata")
    assert {
        parse_time(text, settings)
        for text in ("2024-06-03 13:30", "2024-06-03T08:00Z", str(START_MS), str(START_MS // 1000))
    } == {START_MS}
    assert parse_time("2024-06-03", settings) == parse_time("20240603", settings) == parse_iso_ms("2024-06-02T18:30Z")
    with pytest.raises(CurbcastError, match="'June' is not a time"):
        parse_time("June", settings)
