"""Turns arrivals and reports into parking observations, and requests a prediction for each order's pickup point."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from typing import override

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import OrderAssigned, OrderCreated, OrderTransition, OutcomeReached
from curbcast.features.listeners import (
    BroadcastListener,
    ErasureListener,
    OrderOutputListener,
    OrderStateListener,
    PingListener,
    ReportListener,
    RestoreListener,
    SeedListener,
    Stage,
)
from curbcast.features.operator import Operator, ScoringQueue
from curbcast.features.parking.bucket_statistics import STATISTIC_NAMES, compute_bucket_statistics
from curbcast.features.parking.buckets import ObservationStore
from curbcast.features.parking.cells import NEIGHBORHOOD_OFFSETS, get_s2_cell, get_time_slot
from curbcast.features.parking.observations import ID_BYTES, pack_arrival, pack_report
from curbcast.features.parking.sampling import ArrivalSampler
from curbcast.features.parking.spatial_aggregates import WEIGHTED_SUM_NAMES, WeightedSums
from curbcast.features.parking.trajectories import TrajectoryRecorder
from curbcast.schemas.events import Report

TASK_NAME = "parking"
_ARRIVALS_INDEX = WEIGHTED_SUM_NAMES.index("block_hours_arrivals")
_EXTRA_S_INDEX = WEIGHTED_SUM_NAMES.index("block_hours_extra_s")
_WALK_M_INDEX = WEIGHTED_SUM_NAMES.index("block_hours_walk_m")
_MIN_ARRIVAL_WEIGHT = 0.01
_MAX_CACHED_CELLS = 4096
_OBSERVATIONS_PER_SEED = 4000


class ParkingFeatures(Struct, gc=False):
    """The features of one destination at one time."""

    cell: int
    # The latitude and the longitude.
    point: tuple[float, float]
    # The values of `WEIGHTED_SUM_NAMES`.
    sums: WeightedSums
    # The values of `STATISTIC_NAMES`, or None if no deployed model reads any of them.
    statistics: NDArray[np.float32] | None
    shard: int = 0
    # For a request: the order, and the id of its prediction.
    order_id: str = ""
    prediction_id: str = ""


class ParkingOperator(
    Operator,
    OrderStateListener,
    OrderOutputListener,
    ReportListener,
    PingListener,
    BroadcastListener,
    RestoreListener,
    ErasureListener,
    SeedListener,
):
    """Queues a request for each order's first assignment, and a label, the packed bytes, for each new observation."""

    name = "parking"
    stage = Stage.OBSERVATIONS

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self._recorder = TrajectoryRecorder(context)
        self.observation_store = ObservationStore(context)
        self._sampler = ArrivalSampler(context, self.observation_store)
        self.observation_store.subscribe_to_changes(self._invalidate_statistics)
        self.scoring_queue = ScoringQueue[ParkingFeatures, bytes]()
        # False if only another task reads this operator's features: nothing would drain the queue.
        self._is_scored = TASK_NAME in context.task_names
        # By cell, then by time slot.
        self._cached_statistics: dict[int, dict[int, NDArray[np.float32]]] = {}

    def get_arrival_summary(self, lat: float, lng: float, ts: int) -> tuple[float, float, float]:
        """Return the weighted count, mean extra seconds and mean meters walked of arrivals near `lat`, `lng`, `ts`."""
        sums = self.observation_store.spatial_aggregator.get_weighted_sums(lat, lng, ts)
        weight = sums.item(_ARRIVALS_INDEX)
        if weight <= _MIN_ARRIVAL_WEIGHT:
            return 0.0, 0.0, 0.0
        return weight, sums.item(_EXTRA_S_INDEX) / weight, sums.item(_WALK_M_INDEX) / weight

    def build_features(self, lat: float, lng: float, ts: int, shard: int = 0) -> ParkingFeatures:
        """Return the features of the destination `lat`, `lng` at `ts`, for a request that belongs to `shard`."""
        cell = get_s2_cell(lat, lng)
        sums = self.observation_store.spatial_aggregator.get_weighted_sums(lat, lng, ts)
        required_features = self.context.required_features.get(TASK_NAME, frozenset())
        statistics = self._get_statistics(cell, ts) if _includes_statistics(required_features) else None
        return ParkingFeatures(cell, (lat, lng), sums, statistics, shard)

    @override
    def couples_rides(self) -> bool:
        return False

    @override
    def on_restore(self) -> None:
        self._recorder.finish_restore()
        self.observation_store.rebuild_indexes()
        self._cached_statistics.clear()

    @override
    def on_pings(self, pings: AcceptedPings, start: int, end: int, /) -> None:
        self._recorder.record_pings(pings, start, end)

    @override
    def update_on_order(self, transition: OrderTransition) -> None:
        if type(transition) is OrderCreated:
            self._sampler.count_order(transition.order.first_assigned_at)

    @override
    def emit_on_order(self, transition: OrderTransition) -> None:
        if type(transition) is OutcomeReached:
            self._emit_on_outcome(transition.order, transition.outcome)
        elif type(transition) is OrderAssigned:
            self._emit_on_assignment(transition.order, transition.event.ts, transition.is_first)

    @override
    def update_on_report(self, report: Report) -> None:
        self.update_on_broadcast(pack_report(report))

    @override
    def update_on_broadcast(self, payload: bytes) -> None:
        if (header := self.observation_store.add_observation(payload)) and self._is_scored:
            self.scoring_queue.add_label("", header.ts, payload)

    @override
    def erase_courier(self, courier_id: str) -> None:
        self._recorder.stop_tracking(courier_id)

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        buckets = self.observation_store.table.values()
        observations = sorted(observation for bucket in buckets for observation in bucket.observations)
        for chunk in batched(observations, _OBSERVATIONS_PER_SEED, strict=False):
            # The key is the first observation's identity, so a seed of another period replaces nothing.
            yield chunk[0][:ID_BYTES].hex(), msgspec.msgpack.encode(chunk)

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        for observation in msgspec.msgpack.decode(payload, type=list[bytes]):
            self.observation_store.add_observation(observation)

    def _emit_on_assignment(self, order: Order, ts: int, is_first: bool) -> None:
        self._recorder.start_tracking(order.courier_id, ts)
        if is_first and self._is_scored:
            shard = self.context.fleet.order_predictions[order.order_id].shard
            features = self.build_features(order.lat, order.lng, ts, shard)
            features.order_id = order.order_id
            features.prediction_id = order.format_prediction_id("parking")
            self.scoring_queue.add_request(order.key, ts, features)

    def _emit_on_outcome(self, order: Order, outcome: str) -> None:
        courier_id = order.courier_id
        if outcome == "cancelled" or courier_id not in self.context.fleet.positions:
            return
        is_pickup = outcome == "picked_up"
        ts = order.picked_up_at if is_pickup else order.delivered_at
        lat = order.lat if is_pickup else order.dropoff_lat
        lng = order.lng if is_pickup else order.dropoff_lng
        reporting_courier_id = order.picked_up_by if is_pickup else order.delivered_by
        if ts and lat is not None and lng is not None and reporting_courier_id in (None, courier_id):
            arrival = self._recorder.finish_arrival(courier_id, lat, lng, ts, self._sampler.is_sampled(lat, lng, ts))
            if isinstance(arrival, str):
                self.context.diagnostic_counts[f"no parking evidence: {arrival}"] += 1
            else:
                observation = pack_arrival(f"{outcome}:{order.key}", ts, lat, lng, arrival)
                self.context.broadcast_update(self, ts, observation)
        courier = self.context.fleet.couriers.get(courier_id)
        if courier and courier.open_order_ids:
            self._recorder.start_tracking(courier_id, ts or 0)
        else:
            self._recorder.stop_tracking(courier_id)

    def _get_statistics(self, cell: int, ts: int) -> NDArray[np.float32]:
        if len(self._cached_statistics) >= _MAX_CACHED_CELLS:
            self._cached_statistics.clear()
        slot = get_time_slot(self.context.calendar, ts)
        statistics_by_slot = self._cached_statistics.setdefault(cell, {})
        if slot not in statistics_by_slot:
            statistics_by_slot[slot] = compute_bucket_statistics(self.observation_store.cells, cell, slot)
        return statistics_by_slot[slot]

    def _invalidate_statistics(self, cell: int) -> None:
        if self._cached_statistics:
            for offset in NEIGHBORHOOD_OFFSETS:
                self._cached_statistics.pop(cell + offset, None)


@lru_cache
def _includes_statistics(feature_names: frozenset[str]) -> bool:
    return not feature_names.isdisjoint(STATISTIC_NAMES)
