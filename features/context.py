"""`ProcessingContext`: what the operators of one worker share."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import cast

from curbcast.features.calendar import LocalCalendar
from curbcast.features.fleet.state import FleetState
from curbcast.features.listeners import BroadcastListener, Listener
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.state.registry import StateRegistry
from curbcast.features.topology import Topology
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.internal import BroadcastUpdate
from curbcast.schemas.ping_columns import NO_PINGS
from curbcast.schemas.settings import Settings


class ProcessingContext:
    """Holds the settings, the watermark, the state tables, the fleet's state and the operator topology."""

    def __init__(
        self, settings: Settings, ownership: ShardOwnership | None = None, task_names: Iterable[str] = ()
    ) -> None:
        """By default `ownership` is the only shard. `task_names` are the tasks that consume prediction requests."""
        self.settings = settings
        self.definitions = load_feature_definitions(settings)
        self.ownership = ownership or ShardOwnership()
        self.task_names = frozenset(task_names)
        self.calendar = LocalCalendar(settings.timezone, settings.interval_ms, settings.region)
        # The last whole minute that the watermark reached; 0 before the first.
        self.watermark_ms = 0
        # For each task, the names of the features that its deployed models read. The engine sets them before each
        # batch, and an operator may skip a costly feature that is not among them.
        self.required_features: dict[str, frozenset[str]] = dict.fromkeys(self.task_names, frozenset())
        # Counts of notable conditions since this worker started, which it reports as `notices`.
        self.diagnostic_counts: Counter[str] = Counter()
        # Updates for the other workers, which the engine takes after each batch.
        self.broadcast_updates: list[BroadcastUpdate] = []
        # During `PingListener.on_pings`: the columns that an accepted ping's `row_index` indexes.
        self.current_pings = NO_PINGS
        self.tables = StateRegistry()
        self.topology = Topology()
        self.fleet = FleetState(
            settings, self.ownership, self.tables, self.diagnostic_counts, get_watermark_ms=lambda: self.watermark_ms
        )
        self._operators_by_type: dict[object, Listener] = {}

    def get_operator[T: Listener](self, operator_type: Callable[[ProcessingContext], T]) -> T:
        """Return this worker's one instance of `operator_type`, which the first call creates and subscribes.

        Make the first call before the tables are restored and before any event, or the operator misses them.
        """
        if operator_type not in self._operators_by_type:
            operator = operator_type(self)
            self.topology.subscribe_listener(operator)
            self._operators_by_type[operator_type] = operator
        return cast("T", self._operators_by_type[operator_type])

    def is_task_enabled(self, task_name: str) -> bool:
        """Return whether the `predict` setting includes `task_name`. Training runs only one of the enabled tasks."""
        return self.settings.is_predicted(task_name)

    def broadcast_update(self, listener: BroadcastListener, ts: int, payload: bytes) -> None:
        """Pass `payload` to `listener` at once, and to its instances in the other workers as an event at `ts`."""
        listener.update_on_broadcast(payload)
        if not self.ownership.owns_all_shards:
            self.broadcast_updates.append(BroadcastUpdate(ts, listener.name, payload))
