"""The interfaces through which an operator subscribes to a stream: it inherits one for each stream that it needs.

`update_on_*` methods run in every worker, exactly once for each fact, and write broadcast state. `emit_on_*` methods
run after them, at least once, in the worker that owns the courier or request. They request predictions and write keyed
state. After a takeover, the broadcast state may be ahead of the event that an `emit_on_*` method receives.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto

from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.rows import Order, Ride, RideEndpoints
from curbcast.features.fleet.transitions import OrderTransition
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.schemas.batch import OdCounts
from curbcast.schemas.events import OrderEvent, Report, RideEvent, SourceEvent
from curbcast.schemas.predictions import Prediction


class Stage(IntEnum):
    """The subscription order: on every stream, listeners are called by stage, and within a stage by name."""

    # Operators that maintain the aggregates which later stages read.
    AGGREGATES = auto()
    # Operators that take a snapshot of the features and request a prediction.
    REQUESTS = auto()
    # Operators that derive an observation from an event, which that event's requests must not yet see.
    OBSERVATIONS = auto()
    # Label joins and calibration, which add to the online metrics.
    EVALUATION = auto()
    # Whatever publishes the results of the earlier stages.
    PUBLICATION = auto()


class Listener(ABC):
    """The base of the interfaces below."""

    # Unique in a worker. Seeds and broadcast updates are stored under it, so it must not change.
    name: str
    stage: Stage = Stage.AGGREGATES

    def couples_rides(self) -> bool:
        """Return whether it may share state between ride events and other events, with the deployed models.

        If no listener of events does, the ride events of a tick are applied together, at two thirds of the cost.
        """
        return True


class OrderStateListener(Listener):
    @abstractmethod
    def update_on_order(self, transition: OrderTransition) -> None:
        """Handle a `transition` of any order."""


class OrderChangeListener(Listener):
    @abstractmethod
    def update_on_order_change(self, event: OrderEvent, old_order: Order, order: Order) -> None:
        """Handle an `event` that is no duplicate, and that turned the row `old_order`, possibly empty, into `order`."""


class OrderOutputListener(Listener):
    @abstractmethod
    def emit_on_order(self, transition: OrderTransition) -> None:
        """Handle `OrderAssigned`, `OrderReassigned` or `OutcomeReached` if an owned courier holds or held the order."""


class RideRequestListener(Listener):
    @abstractmethod
    def update_on_request(self, event: RideEvent) -> None:
        """Handle a request `event` that has a new id, or that replaces the request which was just retracted."""

    @abstractmethod
    def retract_request(self, ts: int, endpoints: RideEndpoints) -> None:
        """Undo the update for the request at `ts` with `endpoints`, since an earlier one with its id has arrived."""


class RideCompletionListener(Listener):
    @abstractmethod
    def update_on_completion(self, request_id: str, ride: Ride) -> None:
        """Handle a `ride` whose request and completion are now both known."""


class RideChangeListener(Listener):
    @abstractmethod
    def update_on_ride_change(self, event: RideEvent, old_ride: Ride, ride: Ride) -> None:
        """Handle an `event` that gave the row `old_ride` an outcome or an earlier request, which results in `ride`."""


class RideOutputListener(Listener):
    @abstractmethod
    def emit_on_request(self, event: RideEvent, shard: int) -> None:
        """Handle a request `event` whose id belongs to the owned `shard`."""

    @abstractmethod
    def emit_on_completion(self, request_id: str, ride: Ride) -> None:
        """Handle an owned `ride` whose request and completion are both known. In a replay, `ride.route` is None."""

    @abstractmethod
    def emit_on_cancellation(self, request_id: str, ride: Ride) -> None:
        """Handle an owned `ride` whose request and cancellation are both known."""


class ReportListener(Listener):
    @abstractmethod
    def update_on_report(self, report: Report) -> None:
        """Handle a parking `report` with a new id."""


class SourceListener(Listener):
    @abstractmethod
    def update_on_source_event(self, event: SourceEvent) -> None:
        """Handle an `event` of any declared source, unless its `id` is a duplicate."""


class OdCountsListener(Listener):
    @abstractmethod
    def update_on_od_counts(self, counts: OdCounts) -> None:
        """Handle the `counts` of one interval of an `--od-counts` table."""


class PingListener(Listener):
    """Receives every accepted ping of the owned couriers, in ranges during which the watermark does not change.

    Per-courier state belongs in a `CourierTable` or a `CourierArray`, which a kernel indexes by a ping's `slot`. Ride
    events and reports do not end a range, so their listeners must not read state that pings change.
    """

    # If True, each order event ends a range. If False, the calls are fewer, and the orders may be ahead of the pings.
    reads_orders = True

    @abstractmethod
    def on_pings(self, pings: AcceptedPings, start: int, end: int, /) -> None:
        """Handle `pings[start:end]`, which is not empty. The positions are already at its end. `pings` is reused."""


class WatermarkListener(Listener):
    @abstractmethod
    def on_watermark(self, watermark_ms: int) -> None:
        """Handle the advance to `watermark_ms`, a whole minute, before any event at that time and before rows expire.

        Minutes without events may be skipped. While history is being published, events run ahead of the watermark.
        """


class BroadcastListener(Listener):
    @abstractmethod
    def update_on_broadcast(self, payload: bytes) -> None:
        """Handle, at least once, a `payload` that this operator passed to `broadcast_update` in any worker."""


class RestoreListener(Listener):
    @abstractmethod
    def on_restore(self) -> None:
        """Rebuild whatever is derived from the tables, which were just loaded from a checkpoint."""


class WriteBackListener(Listener):
    @abstractmethod
    def write_back_state(self) -> None:
        """Copy to the tables whatever was changed only in a cache. This precedes each checkpoint."""


class OnlineStoreListener(Listener):
    @abstractmethod
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        """Add to `updates` the online store keys that changed since the last call. A backtest never calls this."""

    def schedule_key_rewrite(self, key: str) -> bool:
        """Have the hash `key`, of which Redis lost fields, deleted and written in full. Return False if unable to."""
        return False


class ErasureListener(Listener):
    @abstractmethod
    def erase_courier(self, courier_id: str) -> None:
        """Remove every row about `courier_id`. The fleet's own tables still hold the courier during this call."""


class SeedListener(Listener):
    @abstractmethod
    def export_seeds(self) -> Iterable[tuple[str, bytes]]:
        """Return what `curbcast seed` sends: (key, payload of at most 500 kB), with no courier id in either."""

    @abstractmethod
    def apply_seed(self, key: str, payload: bytes) -> None:
        """Merge an exported seed. Applying it twice, or over events already seen, must count nothing twice."""


class PredictionListener[R](Listener):
    """Receives the predictions for its own requests, so a task names it and it has no subscription."""

    @abstractmethod
    def on_predictions(self, results: Sequence[R]) -> None:
        """Handle the `results` of earlier requests, in request order, before the next checkpoint."""


class TimerListener[R](PredictionListener[R]):
    """Sets event-time timers from its predictions. Timers fire only where requests are scored, so never in training.

    At each tick of the watermark, and after each `on_timer`, the engine scores the queued requests before it looks for
    a due timer. So the timers do not depend on batch sizes.
    """

    @abstractmethod
    def get_next_timer_ms(self) -> int | None:
        """Return the tick at which the earliest timer is due, or None if there is no timer."""

    @abstractmethod
    def on_timer(self, tick_ms: int) -> None:
        """Handle and remove the timers that are due at or before `tick_ms`, before any event at that time."""


class PublishedPredictionListener(Listener):
    """A `PredictionListener` that stores predictions which must equal the published ones, even after a rebuild."""

    @abstractmethod
    def replace_prediction(self, recomputed: Prediction, published: Prediction | None) -> None:
        """Store `published` in place of `recomputed`, whose result `on_predictions` has just received.

        `published` is None if the output topic no longer has it. Of a key's updates, only the last is passed.
        """
