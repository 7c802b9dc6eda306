"""The engine's input: batches of events in event-time order, whether read from Kafka or from files."""

from enum import Enum
from operator import attrgetter
from typing import Any

from msgspec import Struct

from curbcast.schemas.events import OrderEvent, Report, RideEvent, SourceEvent
from curbcast.schemas.internal import BroadcastUpdate, RelayedPings
from curbcast.schemas.ping_columns import PingColumns

# Later than every timestamp.
END_OF_TIME_MS = 2**62


class OdCounts(Struct):
    """One interval's rows of an `--od-counts` table. `ts` is the interval's last millisecond."""

    ts: int
    interval_start: int
    zones: list[str]
    # Integer numpy arrays of equal length. `origins` and `dests` index `zones`, and each pair occurs once.
    origins: Any
    dests: Any
    counts: Any


type Event = OrderEvent | RideEvent | Report | SourceEvent | OdCounts | RelayedPings | BroadcastUpdate


class ReplayMode(Enum):
    """How to replay an event after a rebalance, when the state and the output were committed at different offsets."""

    EMIT_ONLY = "the state includes the event, but its predictions may not have been published"
    STATE_ONLY = "the event's predictions were published, but the state does not include it"


# Module constants for the per-event path: an enum attribute lookup costs more than the comparison that uses it.
EMIT_ONLY = ReplayMode.EMIT_ONLY
STATE_ONLY = ReplayMode.STATE_ONLY


class EventEnvelope(Struct, gc=False):
    """An event other than a ping, with its sort key and an opaque reference to its `source` record."""

    ts: int
    sort_key: tuple[int, int, str, int]
    event: Event
    source: Any = None
    replay_mode: ReplayMode | None = None


class EventBatch(Struct):
    """`pings` sorted by `ts` and `envelopes` sorted by `sort_key`. At equal timestamps, pings are processed first.

    Event time may advance up to `watermark_ms`, and no further.
    """

    pings: PingColumns
    envelopes: list[EventEnvelope]
    watermark_ms: int


get_timestamp = attrgetter("ts")
get_sort_key = attrgetter("sort_key")

# The processing order of events that have the same timestamp.
_PING_RANK = 0
_REPORT_RANK = 1
_START_RANK = 2
_OUTCOME_RANK = 3
_AGGREGATE_RANK = 4

# By event type: its rank, and the tiebreaker between events that also have the same id.
_RANK_AND_STAGE = {
    "assigned": (_START_RANK, 0),
    "requested": (_START_RANK, 1),
    "arrived": (_OUTCOME_RANK, -1),
    "picked_up": (_OUTCOME_RANK, 0),
    "delivered": (_OUTCOME_RANK, 1),
    "cancelled": (_OUTCOME_RANK, 2),
    "completed": (_OUTCOME_RANK, 3),
    "unassigned": (_OUTCOME_RANK, 4),
}


def get_first_timestamp(batch: EventBatch) -> int:
    """Return the earliest event time in `batch`, or 0 if it is empty."""
    times_ms: list[int] = [*batch.pings.rows["ts"][:1].tolist(), *(envelope.ts for envelope in batch.envelopes[:1])]
    return min(times_ms, default=0)


def get_history_start_ms(batch: EventBatch) -> int:
    """Like `get_first_timestamp`, but ignore declared sources, whose files often cover more time than the others."""
    first_envelope = next((item for item in batch.envelopes if not isinstance(item.event, SourceEvent)), None)
    return get_first_timestamp(EventBatch(batch.pings, [first_envelope] if first_envelope else [], 0))


def build_envelope(event: Event, source: Any = None) -> EventEnvelope:
    """Wrap `event` and its `source` record with the sort key (timestamp, rank, id, lifecycle stage)."""
    ts = event.ts
    if isinstance(event, OrderEvent):
        rank, stage = _RANK_AND_STAGE[event.type]
        return EventEnvelope(ts, (ts, rank, event.order_id, stage), event, source)
    if isinstance(event, RideEvent):
        rank, stage = _RANK_AND_STAGE[event.type]
        return EventEnvelope(ts, (ts, rank, event.request_id, stage), event, source)
    if isinstance(event, Report):
        return EventEnvelope(ts, (ts, _REPORT_RANK, event.report_id, 0), event, source)
    if isinstance(event, SourceEvent):
        return EventEnvelope(ts, (ts, _REPORT_RANK, event.source, 1), event, source)
    rank = _PING_RANK if isinstance(event, RelayedPings) else _AGGREGATE_RANK
    return EventEnvelope(ts, (ts, rank, "", 0), event, source)
