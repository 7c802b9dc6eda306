"""Converts the couriers' motions and the pickup statistics from MessagePack arrays to packed array rows."""

import struct
from math import nan

from msgspec import msgpack

_MOTION = struct.Struct("<qi6dq?")
_STATISTICS = struct.Struct("<qiqdqd")
_MISSING_FIX = (nan, nan, nan)
_BROADCAST_SHARD = -1


def convert_motion(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `pickup-paces`."""
    shard, updated_at_ms, arrival_fix, previous_fix, last_fix_ms = msgpack.decode(row)
    fixes = (*(arrival_fix or _MISSING_FIX), *(previous_fix or _MISSING_FIX))
    return _MOTION.pack(updated_at_ms, shard, *fixes, last_fix_ms, False)


def convert_pickup_statistics(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `pickup-places` or `pickup-couriers`."""
    updated_at_ms, *statistics = msgpack.decode(row)
    return _STATISTICS.pack(updated_at_ms, _BROADCAST_SHARD, *statistics)
