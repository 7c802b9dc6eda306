"""Converts the sums of trip slowdowns from MessagePack arrays to packed array rows."""

import struct

from msgspec import msgpack

from curbcast.features.state.table import BROADCAST_SCOPE


def convert_slowdown_sums(_key: str, row: bytes) -> bytes:
    """Convert a `row` of the table `traffic` or `traffic-cells`."""
    updated_at_ms, *counts_and_sums = msgpack.decode(row)
    return struct.pack(f"<qi{len(counts_and_sums)}d", updated_at_ms, BROADCAST_SCOPE, *counts_and_sums)
