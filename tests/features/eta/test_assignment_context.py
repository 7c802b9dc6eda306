import struct
from math import isnan

import msgspec

from curbcast.features.eta.assignment_context import AssignmentContext
from curbcast.features.eta.snapshot_layout import ASSIGNMENT_COLUMNS


def pack_values(values):
    return struct.pack(f"<{len(values)}d", *values)


def read_stored_row(*fields):
    row = msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=AssignmentContext)
    values = struct.unpack(f"<{len(ASSIGNMENT_COLUMNS)}d", row.get_context_features())
    return dict(zip(ASSIGNMENT_COLUMNS, values, strict=True))


def test_format_1_row_without_column_names_is_read_by_position():
    actual = read_stored_row(0, 1000, pack_values(range(23)), 2000.0, None)
    expected = {"current_eta_at": 0, "poi_code": 1, "courier_late_s": 9, "poi_type_slowness": 14, "requests_near": 22}
    assert {name: actual[name] for name in expected} == expected


def test_row_with_other_columns_is_read_by_name():
    actual = read_stored_row(0, 1000, pack_values([1, 2, 3]), 2000.0, None, "place_pickups,removed_feature,poi_code")
    assert {name: value for name, value in actual.items() if not isnan(value)} == {"place_pickups": 1, "poi_code": 3}
    assert isnan(actual["place_slowness"])
