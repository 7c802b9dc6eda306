"""The ids of an order's ETAs. A request carries the variable part of its id as a number, its `tag`."""

import mmh3
import msgspec

from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.snapshots import PROMISE
from curbcast.features.eta.triggers import PING_TAG
from curbcast.features.fleet.rows import format_prediction_id
from curbcast.schemas.events import OrderEvent

_CAUSE_HASH_BYTES = 8
_encode_msgpack = msgspec.msgpack.Encoder().encode

# The event that causes an update, or the fields that identify it.
type UpdateCause = OrderEvent | tuple[str, ...]


def hash_cause(cause: UpdateCause) -> int:
    """Return the tag that distinguishes the updates of `cause` from those of other events in the same millisecond."""
    # A struct's encoding depends on how many fields its class declares, so a new field would change every id.
    # The extra fields are left out, so that declaring one changes no id either.
    if isinstance(cause, OrderEvent) and cause.extras:
        cause = msgspec.structs.replace(cause, extras=())
    encoded = _encode_msgpack(cause if isinstance(cause, tuple) else msgspec.to_builtins(cause))
    return int.from_bytes(mmh3.hash_bytes(encoded)[:_CAUSE_HASH_BYTES])


def list_prediction_ids(requests: EtaRequests) -> list[str]:
    """Return the id of the record for each of `requests`."""
    rows = requests.rows
    columns = (rows["kind"].tolist(), rows["is_evaluated"].tolist(), rows["ts"].tolist(), rows["tag"].tolist())
    ids = []
    for (order_id, _, reuse_count), kind, is_evaluated, ts, tag in zip(requests.attributes, *columns, strict=True):
        if kind == PROMISE:
            ids.append(format_prediction_id("promise", order_id, reuse_count))
        elif not is_evaluated:
            ids.append(f"update:{tag}:timer:{order_id}")
        elif tag == PING_TAG:
            ids.append(f"update:{ts}:ping:{order_id}")
        else:
            ids.append(f"update:{ts}:{tag:016x}:{order_id}")
    return ids
