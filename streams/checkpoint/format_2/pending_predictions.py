"""Converts the ETA predictions that await their label from MessagePack arrays to packed array rows."""

import struct
from typing import Any

from msgspec import msgpack

# Format 1 had no timer updates and no deadlines, so their fields are padding.
_HEADER = struct.Struct("<qiibb4x")
_PREDICTION = struct.Struct("<16sqdddqdffb8x")
_MAX_SAMPLED_UPDATES = 6


def convert_pending_predictions(_key: str, row: bytes, has_updates: bool = True) -> bytes:
    """Convert a `row` of the table `<task>-waiting` of an ETA task, which `has_updates` or else only promises."""
    shard, updated_at_ms, first, latest, updates, updates_to_skip, sampling_stride = msgpack.decode(row)
    updates = updates or []
    predictions = [first]
    if has_updates:
        predictions += latest, None, *updates, *[None] * (_MAX_SAMPLED_UPDATES - len(updates))
    shadows = [prediction and prediction[-1] for prediction in predictions]
    header = _HEADER.pack(updated_at_ms, shard, updates_to_skip, sampling_stride.bit_length() - 1, len(updates))
    return (header + b"".join(map(_pack_prediction, predictions + shadows))).rstrip(b"\0")


def _pack_prediction(prediction: list[Any] | None) -> bytes:
    if prediction is None:
        return bytes(_PREDICTION.size)
    ts, (_, kind, *baselines_s), model_id, eta_s, low_s, high_s, prediction_index, _ = prediction
    version = model_id.rpartition("@")[2].encode()
    return _PREDICTION.pack(version, ts, eta_s, low_s, high_s, prediction_index, *baselines_s, kind)
