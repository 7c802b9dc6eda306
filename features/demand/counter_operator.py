"""The operator that connects the OD counters, interval closing and seeding to their streams."""

from collections.abc import Iterator
from typing import override

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counters import OdCounters
from curbcast.features.demand.interval_closer import IntervalCloser
from curbcast.features.demand.seeding import OdSeeder
from curbcast.features.fleet.rows import RideEndpoints
from curbcast.features.listeners import (
    OdCountsListener,
    OnlineStoreListener,
    RestoreListener,
    RideRequestListener,
    SeedListener,
    WatermarkListener,
)
from curbcast.features.operator import Operator
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.schemas.batch import OdCounts
from curbcast.schemas.events import RideEvent


class OdCounterOperator(
    Operator,
    RideRequestListener,
    OdCountsListener,
    WatermarkListener,
    RestoreListener,
    OnlineStoreListener,
    SeedListener,
):
    """Runs in every worker, whichever models are enabled."""

    name = "od-counters"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.counters = OdCounters(context)
        self.interval_closer = IntervalCloser(context.calendar, self.counters)
        self._counts_trips = context.settings.demand_source != "orders"
        self._seeder = OdSeeder(self.counters, context.diagnostic_counts)

    def count_recent_requests(self, lat: float, lng: float, ts: int) -> float:
        """Return the number of requests from the zone of (`lat`, `lng`) in the last whole interval before `ts`."""
        counters = self.counters
        if not counters.store.interval_starts:
            return 0.0
        calendar = self.context.calendar
        previous_start = calendar.get_interval_start(calendar.get_interval_start(ts) - 1)
        return counters.count_outbound(previous_start, counters.zones.resolve_zone_id(lat, lng, None))

    @override
    def couples_rides(self) -> bool:
        return False

    @override
    def update_on_request(self, event: RideEvent) -> None:
        if self._counts_trips:
            self.counters.count_request(event)

    @override
    def retract_request(self, ts: int, endpoints: RideEndpoints) -> None:
        if self._counts_trips:
            self.counters.retract_request(ts, endpoints)

    @override
    def update_on_od_counts(self, counts: OdCounts) -> None:
        self.counters.merge_table_counts(counts)

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        self.interval_closer.close_intervals(watermark_ms)

    @override
    def on_restore(self) -> None:
        self.counters.restore_state()

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        if self.context.ownership.is_leader:
            self.counters.zones.collect_updates(updates)
            self.counters.key_renderer.collect_updates(updates)

    @override
    def schedule_key_rewrite(self, key: str) -> bool:
        key_type, _, start = key.partition(":")
        if key_type == "od":
            self.counters.republish_interval(int(start))
        return key_type == "od"

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        return self._seeder.export_seeds()

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        self._seeder.apply_seed(payload)
