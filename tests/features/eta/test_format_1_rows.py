"""Rows of state format 1 load into the array tables with the same values."""

from math import nan

import numpy as np
import pytest
from msgspec import msgpack

from curbcast.features.eta.courier_motion import MOTION_LAYOUT
from curbcast.features.eta.outcome_statistics import STATISTICS_LAYOUT
from curbcast.features.state.array_table import ArrayTable
from curbcast.streams.checkpoint.format_2.pickup_state import convert_motion, convert_pickup_statistics


def load_row(layout, encoded_row, names):
    assert len(encoded_row) == layout.stored_size
    table = ArrayTable("table", layout)
    table.load_rows([("key", encoded_row)])
    return table.rows[names].item(table.slots_by_key["key"])


@pytest.mark.parametrize("previous_fix", [None, (700, 52.4, 13.3)])
def test_motion_is_converted(previous_fix):
    row = convert_motion("key", msgpack.encode((3, 1000, (800, 52.5, 13.4), previous_fix, 900)))
    fix_names = [f"{fix}_{name}" for fix in ("arrival", "previous") for name in ("ts", "lat", "lng")]
    actual = load_row(MOTION_LAYOUT, row, ["shard", "updated_at_ms", "last_fix_ts", *fix_names])
    np.testing.assert_equal(actual, (3, 1000, 900, 800, 52.5, 13.4, *(previous_fix or (nan, nan, nan))))


def test_pickup_statistics_are_converted():
    row = convert_pickup_statistics("key", msgpack.encode((1000, 7, 6.5, 4, -12.5)))
    names = ["shard", "updated_at_ms", "outcome_count", "mean_log_duration", "deadline_count", "mean_lateness_s"]
    assert load_row(STATISTICS_LAYOUT, row, names) == (-1, 1000, 7, 6.5, 4, -12.5)
