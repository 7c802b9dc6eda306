"""Builds the state of a fleet that has run for `keep_orders`: every order and ride that a worker then retains.

Finished orders and rides are written as rows, since processing their events would take several times as long. A real
worker then processes the events of the last hour.
"""

import random
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.workload import ORDERS_PER_DAY, RIDES_PER_DAY, build_workload_scenario, publish_workload
from curbcast.features.fleet.order_changes import OrderChange
from curbcast.features.fleet.rows import Order, OrderPredictions, Ride
from curbcast.features.fleet.state import FleetState
from curbcast.features.state.table import BROADCAST_SCOPE, StateTable
from curbcast.features.state.tiered_table import TieredTable
from curbcast.schemas.batch import EventBatch, get_timestamp
from curbcast.schemas.events import InputEvent, OrderEvent, Ping, RideEvent
from curbcast.schemas.ping_columns import NO_PINGS
from curbcast.schemas.settings import DAY, HOUR, MINUTE, Settings, parse_duration_ms
from curbcast.schemas.state import Eta
from curbcast.streams.checkpoint.contents import Checkpoint
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.partitioning import build_shard_ownership

_END_MS = build_workload_scenario().start
_LIVE_START_MS = _END_MS - HOUR
_STEP_MS = 10 * MINUTE
_MODEL_ID = "v1-3899f8"
_COURIERS_PER_PLACE = 5
_RUN_TIMEOUT_S = 900


class HistorySize(NamedTuple):
    """The numbers of orders and rides that the stored state has."""

    order_count: int
    ride_count: int


class FleetGenerator:
    """Random finished orders and rides, with sequential ids, times in milliseconds and coordinates of six decimals."""

    def __init__(self, courier_count: int, daily_count: int | None = None) -> None:
        """`daily_count` is the fleet's number of orders a day, and of rides. By default it follows `courier_count`."""
        self._daily_order_count = daily_count or ORDERS_PER_DAY * courier_count
        self._daily_ride_count = daily_count or RIDES_PER_DAY * courier_count
        self._random = random.Random(0).random
        self.courier_ids = [f"courier-{index}" for index in range(courier_count)]
        self._places = [
            (f"place-{index}", *self.sample_point()) for index in range(courier_count // _COURIERS_PER_PLACE + 1)
        ]

    def sample_point(self) -> tuple[float, float]:
        return (41_850_000 + self._sample_below(60_000)) / 1e6, (-87_790_000 + self._sample_below(80_000)) / 1e6

    def sample_eta(self, ts: int) -> Eta:
        tenths = self._sample_below(9000)
        return Eta(ts, tenths / 10, int(tenths * 0.7) / 10, int(tenths * 1.4) / 10, _MODEL_ID)

    def generate_orders(self, start_ms: int, end_ms: int) -> Iterator[Order]:
        """Yields the orders that are assigned from `start_ms` until `end_ms`."""
        for index, ts in self._generate_start_times(start_ms, end_ms, self._daily_order_count):
            courier_id = self.courier_ids[self._sample_below(len(self.courier_ids))]
            place_id, lat, lng = self._places[self._sample_below(len(self._places))]
            dropoff_lat, dropoff_lng = self.sample_point()
            picked_up_at = ts + MINUTE + self._sample_below(14 * MINUTE)
            yield Order(
                order_id=f"order-{index:012}",
                updated_at_ms=ts + 30 * MINUTE,
                courier_id=courier_id,
                first_assigned_at=ts,
                assigned_at=ts,
                lat=lat,
                lng=lng,
                pickup_by=ts + 15 * MINUTE,
                dropoff_lat=dropoff_lat,
                dropoff_lng=dropoff_lng,
                deliver_by=ts + 30 * MINUTE,
                poi_type="food",
                place_id=place_id,
                picked_up_at=picked_up_at,
                delivered_at=picked_up_at + MINUTE + self._sample_below(14 * MINUTE),
                picked_up_by=courier_id,
                delivered_by=courier_id,
            )

    def generate_rides(self, start_ms: int, end_ms: int) -> Iterator[tuple[str, Ride]]:
        """Yields the id and the row of each ride that is requested from `start_ms` until `end_ms`."""
        for index, ts in self._generate_start_times(start_ms, end_ms, self._daily_ride_count):
            completed_at = ts + MINUTE + self._sample_below(29 * MINUTE)
            endpoints = (*self.sample_point(), None, *self.sample_point(), None)
            yield f"ride-{index:012}", Ride(completed_at, ts, completed_at, endpoints=endpoints)

    def generate_order_events(self, start_ms: int, end_ms: int) -> Iterator[OrderEvent]:
        """Yields the three events of each order of `generate_orders`."""
        for order in self.generate_orders(start_ms, end_ms):
            assert order.picked_up_at and order.delivered_at
            fields = {name: getattr(order, name) for name in OrderEvent.__struct_fields__ if hasattr(order, name)}
            yield OrderEvent(type="assigned", ts=order.assigned_at, **fields)
            yield OrderEvent("picked_up", order.order_id, order.picked_up_at, order.courier_id)
            yield OrderEvent("delivered", order.order_id, order.delivered_at, order.courier_id)

    def generate_ride_events(self, start_ms: int, end_ms: int) -> Iterator[RideEvent]:
        """Yields the request and the completion of each ride of `generate_rides`."""
        for request_id, ride in self.generate_rides(start_ms, end_ms):
            assert ride.requested_at and ride.completed_at and ride.endpoints
            origin_lat, origin_lng, _, dest_lat, dest_lng, _ = ride.endpoints
            yield RideEvent(request_id, ride.requested_at, "requested", origin_lat, origin_lng, dest_lat, dest_lng)
            yield RideEvent(request_id, ride.completed_at, "completed")

    def _generate_start_times(self, start_ms: int, end_ms: int, daily_count: int) -> Iterator[tuple[int, int]]:
        """Yields a serial number and a time from `start_ms` until `end_ms`, `daily_count` a day."""
        for index in range(start_ms * daily_count // DAY, end_ms * daily_count // DAY):
            yield index, start_ms + self._sample_below(end_ms - start_ms)

    def _sample_below(self, limit: int) -> int:
        return int(self._random() * limit)


def build_fleet_history(environment: BenchmarkEnvironment, courier_count: int, prefix: str) -> HistorySize:
    """Stores the state of `courier_count` couriers under `prefix`, and returns its size."""
    settings = environment.build_settings(prefix)
    generator = FleetGenerator(courier_count)
    start_ms = _END_MS - parse_duration_ms(settings.keep_orders)
    # A worker creates the state's metadata.
    _process_events(environment, prefix, [Ping(generator.courier_ids[0], start_ms, *generator.sample_point())])
    _store_finished_rows(settings, generator, start_ms)
    _process_events(environment, prefix, sorted(_generate_live_events(generator), key=get_timestamp))
    return _count_stored_rows(settings)


def _process_events(environment: BenchmarkEnvironment, prefix: str, events: list[InputEvent]) -> None:
    publish_workload(environment.build_settings(prefix), events)
    end_offsets = environment.get_end_offsets(prefix)
    worker = environment.start_worker(prefix)
    try:
        worker.wait_until(lambda: environment.is_checkpointed(prefix, end_offsets), _RUN_TIMEOUT_S)
    finally:
        worker.stop()


def _create_engine(settings: Settings) -> Engine:
    """Returns an engine without tasks that owns every shard."""
    return Engine(settings, build_shard_ownership(list(range(settings.partitions)), settings.partitions), task_names=[])


def _store_finished_rows(settings: Settings, generator: FleetGenerator, start_ms: int) -> None:
    """Checkpoints the orders and rides from `start_ms` until `_LIVE_START_MS`, as the watermark advances."""
    engine = _create_engine(settings)
    context = engine.context
    rides = cast("StateTable[Ride]", context.tables["rides"])
    ride_start_ms = _END_MS - parse_duration_ms(settings.keep_requests)
    with closing(RedisCheckpointStore(settings)) as store:
        offsets_by_scope = store.fence_and_restore(range(settings.partitions), context.tables.values())
        broadcast_offsets = offsets_by_scope[BROADCAST_SCOPE]
        engine.finish_restore(broadcast_offsets.clock)
        for step_ms in range(start_ms, _LIVE_START_MS, _STEP_MS):
            end_ms = step_ms + _STEP_MS
            for order in generator.generate_orders(step_ms, end_ms):
                _store_order(context.fleet, generator, order, context.ownership.get_shard(order.courier_id))
            for request_id, ride in generator.generate_rides(max(step_ms, ride_start_ms), end_ms):
                rides.put_row(request_id, ride)
            for watermark_ms in range(step_ms + MINUTE, end_ms + 1, MINUTE):
                engine.process_batch(EventBatch(NO_PINGS, [], watermark_ms), {})
            updates = engine.collect_online_store_updates(include_positions=False)
            # The `order:` keys are new, so they need no merge.
            while updates.documents:
                updates.strings |= updates.documents.popitem()[1]
            broadcast_offsets.clock = broadcast_offsets.newest = end_ms
            checkpoint = Checkpoint(updates, offsets_by_scope)
            checkpoint.collect_table_changes(context.tables.values())
            store.write_checkpoint(checkpoint)
        store.release_fences()


def _store_order(fleet: FleetState, generator: FleetGenerator, order: Order, shard: int) -> None:
    assert order.picked_up_at
    fleet.store_order(OrderChange(order, []), previous_courier_id="", assignment=None)
    predictions = OrderPredictions(
        shard,
        order.updated_at_ms,
        order.courier_id,
        order.assigned_at,
        is_promised=True,
        promise=generator.sample_eta(order.assigned_at),
        latest=generator.sample_eta((order.assigned_at + order.picked_up_at) // 2),
        published_status=order.status,
    )
    fleet.order_predictions.put_row(order.order_id, predictions)


def _generate_live_events(generator: FleetGenerator) -> Iterator[InputEvent]:
    """Yields the order and ride events of the last hour, and a ping from each courier at its start and its end."""
    events: list[InputEvent] = []
    for courier_id in generator.courier_ids:
        point = generator.sample_point()
        events += (Ping(courier_id, ts, *point) for ts in (_LIVE_START_MS, _END_MS))
    events += generator.generate_order_events(_LIVE_START_MS, _END_MS)
    events += generator.generate_ride_events(_LIVE_START_MS, _END_MS)
    return (event for event in events if event.ts <= _END_MS)


def _count_stored_rows(settings: Settings) -> HistorySize:
    tables = _create_engine(settings).context.tables
    tiers = [tables[name] for name in ("orders", "orders-archive", "rides", "rides-archive")]
    with closing(RedisCheckpointStore(settings)) as store:
        store.fence_and_restore([0], tiers)
        store.release_fences()
    return HistorySize(*(cast("TieredTable[Any]", tables[name]).count_rows() for name in ("orders", "rides")))
