"""The base class of operators, and the prediction requests and labels that they queue for a task."""

from typing import Protocol

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.listeners import Listener

# An event time later than that of any event.
NEVER = 2**62


class Operator(Listener):
    """A stateful step of the topology, created by `ProcessingContext.get_operator`.

    A subclass sets `name`, and inherits an interface from `listeners` for each stream that it needs. All state that
    must survive a restart belongs in tables from `context.tables`.
    """

    def __init__(self, context: ProcessingContext) -> None:
        self.context = context


class PredictionRequest[F](Struct, frozen=True, gc=False):
    """A request for one prediction. `features` is a point-in-time snapshot of what the model may know at `ts`."""

    key: str
    ts: int
    features: F


class Label[L](Struct, frozen=True, gc=False):
    """The observed `value` for the earlier requests with this `key`, known from `ts` on."""

    key: str
    ts: int
    value: L


type ScoringEvent[F, L] = PredictionRequest[F] | Label[L]


class EventQueue[E](Protocol):
    """The requests and labels of one task, in event order. An operator fills it, and the engine drains each batch."""

    def __len__(self) -> int: ...

    def take_events(self) -> list[E]:
        """Return the queued requests and labels, and empty the queue."""


class ScoringQueue[F, L]:
    """An `EventQueue` with one object for each request and label. An ETA task has an `EtaRequestQueue` instead."""

    def __init__(self) -> None:
        self._events: list[ScoringEvent[F, L]] = []

    def __len__(self) -> int:
        return len(self._events)

    def add_request(self, key: str, ts: int, features: F) -> None:
        """Request a prediction for `key` from `features`, as they were at `ts`."""
        self._events.append(PredictionRequest(key, ts, features))

    def add_label(self, key: str, ts: int, value: L) -> None:
        """Report `value`, known from `ts` on, as the label of the earlier requests for `key`."""
        self._events.append(Label(key, ts, value))

    def take_events(self) -> list[ScoringEvent[F, L]]:
        """Return the queued requests and labels, and empty the queue."""
        events = self._events
        self._events = []
        return events
