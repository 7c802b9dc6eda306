"""Simulates couriers who accept orders and choose their next stop.

Times are epoch seconds, except in the emitted events.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heapify, heapreplace
from itertools import accumulate, count
from math import ceil
from random import Random

from curbcast.schemas.events import OrderEvent, Report
from curbcast.simulator.city_map import CityMap, Place
from curbcast.simulator.route_plan import RoutePlan, Segment, interpolate_position
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.seasonality import DAY_S, SeasonalityModel, SlotConditions

MAX_ORDERS_PER_COURIER = 5
P_CANCELLED = 0.01
P_PARK_AT_DESTINATION = 0.12
P_REPORT = 0.3
P_WRONG_REPORT = 0.15
_OFF_SHIFT_STEP_S = 600
_MAX_FIRST_OFFER_DELAY_S = 900
# An offer is for the nearest of some sampled places: one candidate, and one more for every this many zones.
_ZONES_PER_CANDIDATE_PLACE = 3
_DROPOFF_SCALE_M = 1000
_MEDIAN_DROPOFF_HANDOVER_S = 40
_PICKUP_DEADLINES_S = (25 * 60, 30 * 60, 40 * 60)
_DELIVERY_DEADLINE_AFTER_PICKUP_S = 30 * 60
# The terms of the cost by which a courier ranks stops.
_ESTIMATED_SPEED_MPS = 7
_DEADLINE_WEIGHT = 0.15
_COST_NOISE_S = 40


@dataclass(frozen=True, slots=True)
class _Stop:
    x: float
    y: float
    deadline_s: float


@dataclass(slots=True)
class SimulatedOrder:
    """`ready_at_s` is hidden from every event."""

    id: str
    place: Place
    pickup: _Stop
    dropoff: _Stop
    ready_at_s: float
    is_picked_up: bool = False

    @property
    def next_stop(self) -> _Stop:
        return self.dropoff if self.is_picked_up else self.pickup


@dataclass(slots=True)
class _Courier:
    id: str
    route: RoutePlan
    # A fraction of the day, which staggers the couriers' shifts.
    shift_phase: float
    next_offer_at_s: float
    orders: list[SimulatedOrder] = field(default_factory=list)


class FleetSimulator:
    """Plans one stop at a time, so `emit_event` receives events some minutes early and out of time order."""

    def __init__(
        self,
        scenario: Scenario,
        city_map: CityMap,
        emit_event: Callable[[OrderEvent | Report], None],
        *,
        makes_offers: bool = True,
    ) -> None:
        """Without `makes_offers`, couriers get orders only through `add_order`."""
        self._makes_offers = makes_offers
        self._city_map = city_map
        self._seasonality = SeasonalityModel(scenario)
        self._emit_event = emit_event
        self._rng = Random(f"fleet {scenario.seed}")
        self._order_ids = (f"{scenario.get_id_prefix('o')}{number}" for number in count(1))
        self._report_ids = (f"{scenario.get_id_prefix('k')}{number}" for number in count(1))
        self._cumulative_popularity = list(accumulate(place.popularity for place in city_map.places))
        # The segments of the step being planned. All the route plans append to this list.
        self._step_segments: list[Segment] = []
        start_s = scenario.start / 1000
        digit_count = max(3, len(str(scenario.couriers)))
        self.courier_ids = [f"c{index + 1:0{digit_count}}" for index in range(scenario.couriers)]
        self._couriers = [self._create_courier(index, start_s) for index in range(scenario.couriers)]
        # A heap of (the end time of the courier's route plan, the courier's index).
        self._planning_queue = [(start_s, index) for index in range(scenario.couriers)]
        heapify(self._planning_queue)

    def plan_routes(self, until_s: float) -> list[Segment]:
        """Extend every courier's route to `until_s` or slightly beyond, and return the new segments."""
        segments: list[Segment] = []
        while self._planning_queue:
            planned_until_s, index = self._planning_queue[0]
            if planned_until_s >= until_s:
                break
            courier = self._couriers[index]
            self._plan_step(courier)
            segments += self._step_segments
            self._step_segments.clear()
            heapreplace(self._planning_queue, (courier.route.time_s, index))
        return segments

    def sample_order(self, rng: Random, place: Place, time_s: float, conditions: SlotConditions) -> SimulatedOrder:
        """Return a new order that is placed at `place` at `time_s`, with its random values drawn from `rng`."""
        dropoff_x, dropoff_y = self._city_map.sample_point_near(rng, place.x, place.y, _DROPOFF_SCALE_M)
        preparation_s = (
            place.preparation_s
            * (0.8 + 0.5 * conditions.meal_demand)
            * rng.lognormvariate(0, 0.2)
            * self._seasonality.get_slowdown_factor(time_s)
        )
        pickup_by_s = time_s + rng.choice(_PICKUP_DEADLINES_S)
        deliver_by_s = pickup_by_s + _DELIVERY_DEADLINE_AFTER_PICKUP_S
        return SimulatedOrder(
            id=next(self._order_ids),
            place=place,
            pickup=_Stop(place.x, place.y, pickup_by_s),
            dropoff=_Stop(dropoff_x, dropoff_y, deliver_by_s),
            ready_at_s=time_s + preparation_s,
        )

    def build_assignment(self, order: SimulatedOrder, courier_id: str, time_s: float) -> OrderEvent:
        """Return the event that assigns `order` to `courier_id` at `time_s`, without the courier's location."""
        pickup_lat, pickup_lng = self._city_map.to_coordinates(order.pickup.x, order.pickup.y)
        dropoff_lat, dropoff_lng = self._city_map.to_coordinates(order.dropoff.x, order.dropoff.y)
        return OrderEvent(
            type="assigned",
            order_id=order.id,
            ts=_to_timestamp_ms(time_s),
            courier_id=courier_id,
            lat=pickup_lat,
            lng=pickup_lng,
            pickup_by=_to_timestamp_ms(order.pickup.deadline_s),
            dropoff_lat=dropoff_lat,
            dropoff_lng=dropoff_lng,
            deliver_by=_to_timestamp_ms(order.dropoff.deadline_s),
            poi_type=order.place.poi_type,
            place_id=order.place.id,
        )

    def add_order(self, order: SimulatedOrder, courier_id: str, time_s: float) -> None:
        """Assign `order` to `courier_id` at `time_s`, until which the routes must be planned."""
        self._couriers[self.courier_ids.index(courier_id)].orders.append(order)
        self._emit_event(self.build_assignment(order, courier_id, time_s))

    def _create_courier(self, index: int, start_s: float) -> _Courier:
        return _Courier(
            id=self.courier_ids[index],
            route=RoutePlan(index, self._city_map, self._rng, self._step_segments, start_s),
            shift_phase=self._rng.random(),
            next_offer_at_s=start_s + self._rng.uniform(0, _MAX_FIRST_OFFER_DELAY_S),
        )

    def _plan_step(self, courier: _Courier) -> None:
        """Plan one stop or idle period, and assign the offers that the courier accepts during it."""
        route = courier.route
        rng = self._rng
        conditions = self._seasonality.get_conditions(route.time_s)
        is_on_shift = (courier.shift_phase + route.time_s / DAY_S) % 1 < conditions.on_shift_fraction
        self._cancel_random_orders(courier)
        if not self._makes_offers:
            courier.next_offer_at_s = route.time_s
        if courier.orders:
            self._visit_stop(courier, self._choose_next_order(courier), conditions)
        elif is_on_shift:
            route.wait_for(courier.next_offer_at_s - route.time_s + rng.uniform(10, 40))
        else:
            # A gap between segments produces no pings.
            route.time_s += _OFF_SHIFT_STEP_S
        offers_per_hour = 1.9 + 2.2 * conditions.meal_demand
        while self._makes_offers and courier.next_offer_at_s < route.time_s:
            if is_on_shift and rng.random() * MAX_ORDERS_PER_COURIER > len(courier.orders):
                self._assign_order(courier, courier.next_offer_at_s, conditions)
            courier.next_offer_at_s += 1 + rng.expovariate(offers_per_hour / 3600)

    def _cancel_random_orders(self, courier: _Courier) -> None:
        for order in list(courier.orders):
            if not order.is_picked_up and self._rng.random() < P_CANCELLED:
                courier.orders.remove(order)
                self._emit_event(OrderEvent("cancelled", order.id, _to_timestamp_ms(courier.route.time_s), courier.id))

    def _choose_next_order(self, courier: _Courier) -> SimulatedOrder:
        """Favour a near stop, an early deadline and an order that will be ready, with some noise."""
        route = courier.route

        def sample_cost_s(order: SimulatedOrder) -> float:
            stop = order.next_stop
            drive_s = (abs(stop.x - route.x) + abs(stop.y - route.y)) / _ESTIMATED_SPEED_MPS
            busy_s = drive_s if order.is_picked_up else max(drive_s, order.ready_at_s - route.time_s)
            return busy_s + _DEADLINE_WEIGHT * (stop.deadline_s - route.time_s) + self._rng.gauss(0, _COST_NOISE_S)

        return min(courier.orders, key=sample_cost_s)

    def _visit_stop(self, courier: _Courier, order: SimulatedOrder, conditions: SlotConditions) -> None:
        """Plan the drive, parking, walk and handover for the next stop of `order`, and the walk back."""
        route = courier.route
        rng = self._rng
        stop = order.next_stop
        slowdown = self._seasonality.get_slowdown_factor(route.time_s)

        pressure_offset = 0.0 if order.is_picked_up else order.place.parking_pressure_offset
        p_limited = self._city_map.compute_p_limited(stop.x, stop.y, pressure_offset, conditions.parking_occupancy)
        is_limited = rng.random() < p_limited
        parks_at_destination = rng.random() < P_PARK_AT_DESTINATION
        if parks_at_destination:
            route.drive_to(stop.x, stop.y, conditions, slowdown)
        else:
            route.park_near(stop.x, stop.y, is_limited, conditions, slowdown)
        parking_location = (route.x, route.y)
        route.walk_to(stop.x, stop.y)

        median_handover_s = _MEDIAN_DROPOFF_HANDOVER_S if order.is_picked_up else order.place.handover_s
        handover_s = median_handover_s * rng.lognormvariate(0, 0.3) * slowdown
        route.wait_for(max(0, order.ready_at_s - route.time_s) + handover_s)
        ts = _to_timestamp_ms(route.time_s)
        self._emit_event(OrderEvent("delivered" if order.is_picked_up else "picked_up", order.id, ts, courier.id))
        if not parks_at_destination and rng.random() < P_REPORT:
            self._emit_parking_report(stop, is_limited, route.time_s)

        route.walk_to(*parking_location)
        route.wait_for(rng.uniform(5, 20))
        if order.is_picked_up:
            courier.orders.remove(order)
        else:
            order.is_picked_up = True

    def _emit_parking_report(self, stop: _Stop, is_limited: bool, handover_at_s: float) -> None:
        is_wrong = self._rng.random() < P_WRONG_REPORT
        lat, lng = self._city_map.to_coordinates(stop.x, stop.y)
        report = Report(
            report_id=next(self._report_ids),
            ts=_to_timestamp_ms(handover_at_s + self._rng.uniform(2, 30)),
            lat=lat,
            lng=lng,
            answer="limited" if is_limited != is_wrong else "easy",
        )
        self._emit_event(report)

    def _assign_order(self, courier: _Courier, time_s: float, conditions: SlotConditions) -> None:
        courier_x, courier_y = interpolate_position(self._step_segments, time_s)
        place = self._sample_place_near(courier_x, courier_y)
        order = self.sample_order(self._rng, place, time_s, conditions)
        courier.orders.append(order)
        event = self.build_assignment(order, courier.id, time_s)
        event.courier_lat, event.courier_lng = self._city_map.to_coordinates(courier_x, courier_y)
        self._emit_event(event)

    def _sample_place_near(self, x: float, y: float) -> Place:
        candidate_count = len(self._city_map.zones) // _ZONES_PER_CANDIDATE_PLACE + 1
        candidates = self._rng.choices(
            self._city_map.places, cum_weights=self._cumulative_popularity, k=candidate_count
        )
        return min(candidates, key=lambda place: abs(place.x - x) + abs(place.y - y))


def _to_timestamp_ms(time_s: float) -> int:
    """Round up, so that an event planned in one window never falls into the previous window."""
    return ceil(time_s * 1000)
