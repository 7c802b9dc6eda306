"""Converts the per-courier rows that pings update from MessagePack arrays to packed array rows."""

import struct

from msgspec import msgpack

_POSITION = struct.Struct("<qiqddqdd")
_SPEED_SAMPLE_START = struct.Struct("<qidd?")
_TRAJECTORY = struct.Struct("<qiqqqdddibb128s")
_FIX_BYTES = 16


def convert_position(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `tracks`. Its listeners' timer is dropped, since each listener keeps its own."""
    shard, updated_at_ms, ts, lat, lng, _, unconfirmed_fix = msgpack.decode(row)
    return _POSITION.pack(max(updated_at_ms, ts), shard, ts, lat, lng, *(unconfirmed_fix or (0, 0.0, 0.0)))


def convert_speed_sample_start(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `speed-anchors`."""
    shard, updated_at_ms, lat, lng, is_paused = msgpack.decode(row)
    return _SPEED_SAMPLE_START.pack(updated_at_ms, shard, lat, lng, is_paused)


def convert_trajectory(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `parking-trails`."""
    shard, updated_at_ms, *fields, fixes = msgpack.decode(row)
    return _TRAJECTORY.pack(updated_at_ms, shard, *fields, len(fixes) // _FIX_BYTES, fixes)
