"""Compares dispatching by quotes with choosing the nearest courier, on the same simulated orders."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from statistics import mean, quantiles
from typing import NamedTuple

from benchmarks.formatting import format_median_and_range, format_table
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.features.fleet.state import FleetState
from curbcast.models.runtime.loader import ModelLoader
from curbcast.schemas.batch import EventBatch, build_envelope, get_sort_key
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.queries import OrderQuote, OrderQuoteQuery
from curbcast.schemas.settings import DAY, HOUR, MINUTE, Settings
from curbcast.simulator.city_map import CityMap
from curbcast.simulator.fleet import FleetSimulator, SimulatedOrder
from curbcast.simulator.gps import GpsSimulator
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.seasonality import SeasonalityModel
from curbcast.streams.engine import Engine
from curbcast.streams.query_runner import QueryRunner
from examples.dispatch_by_quotes import CANDIDATE_COUNT, compute_cost_s

# Returns a candidate's cost, given their distance to the pickup in meters, their open order count and their quote.
type CostFunction = Callable[[float, int, OrderQuote], object]

POLICIES: dict[str, CostFunction] = {
    "nearest": lambda distance_m, order_count, quote: distance_m,
    "fewest orders, then nearest": lambda distance_m, order_count, quote: (order_count, distance_m),
    "quotes": lambda distance_m, order_count, quote: compute_cost_s(quote),
}
_TASK_NAMES = ("pickup-eta", "delivery-eta")
_FIRST_ORDER_DELAY_S = MINUTE / 1000


class DispatchResult(NamedTuple):
    """Over the delivered orders. Times are from the assignment to the delivery."""

    order_count: int
    mean_minutes: float
    p90_minutes: float
    late_fraction: float


def generate_orders(
    scenario: Scenario, city_map: CityMap, fleet: FleetSimulator, orders_per_hour: float
) -> Iterator[tuple[float, SimulatedOrder]]:
    """Yields Poisson arrivals, each with its time in epoch seconds. They do not depend on any assignment."""
    rng = Random(f"orders {scenario.start}")
    seasonality = SeasonalityModel(scenario)
    weights = [place.popularity for place in city_map.places]
    time_s = scenario.start / 1000 + _FIRST_ORDER_DELAY_S
    while (time_s := time_s + rng.expovariate(orders_per_hour / 3600)) < scenario.end / 1000:
        (place,) = rng.choices(city_map.places, weights)
        yield time_s, fleet.sample_order(rng, place, time_s, seasonality.get_conditions(time_s))


def simulate_dispatch(scenario: Scenario, orders_per_hour: float, get_cost: CostFunction) -> DispatchResult:
    """Assigns each order to the cheapest of the nearest couriers. The engine has only the events before the order."""
    settings = Settings(models=str(DEMO_MODELS_DIRECTORY), predict=",".join(_TASK_NAMES))
    models = ModelLoader(settings).load_models()
    engine = Engine(settings)
    runner = QueryRunner(engine)
    events = []
    city_map = CityMap(scenario)
    fleet = FleetSimulator(scenario, city_map, events.append, makes_offers=False)
    gps = GpsSimulator(scenario, city_map, fleet.courier_ids)
    future_events = []
    start_ms = scenario.start
    event_count = 0
    for time_s, order in generate_orders(scenario, city_map, fleet, orders_per_hour):
        assignment = fleet.build_assignment(order, "candidate", time_s)
        end_ms = assignment.ts
        gps.add_segments(fleet.plan_routes(until_s=end_ms / 1000), retain_from_ms=start_ms)
        future_events += events[event_count:]
        event_count = len(events)
        envelopes = sorted((build_envelope(event) for event in future_events if event.ts < end_ms), key=get_sort_key)
        future_events = [event for event in future_events if event.ts >= end_ms]
        engine.process_batch(EventBatch(gps.generate_pings(start_ms, end_ms).to_columns(), envelopes, end_ms), models)
        engine.discard_changes()
        start_ms = end_ms
        candidates = runner.run_query(OrderQuoteQuery(assignment, nearest=CANDIDATE_COUNT), models).quotes
        fleet.add_order(order, choose_courier(engine.context.fleet, candidates, get_cost), time_s)
    # Lets every courier finish.
    fleet.plan_routes(until_s=(scenario.end + DAY) / 1000)
    return summarize_deliveries([event for event in events if isinstance(event, OrderEvent)])


def choose_courier(fleet: FleetState, candidates: list[tuple[float, OrderQuote]], get_cost: CostFunction) -> str:
    """Returns the id of the cheapest of `candidates`, each of which is a distance in meters and a quote."""
    costs = {
        quote.courier_id: get_cost(distance_m, len(fleet.get_open_orders(quote.courier_id)), quote)
        for distance_m, quote in candidates
    }
    return min(costs, key=costs.get)


def summarize_deliveries(events: list[OrderEvent]) -> DispatchResult:
    assignments = {event.order_id: event for event in events if event.type == "assigned"}
    deliveries = [(event, assignments[event.order_id]) for event in events if event.type == "delivered"]
    minutes = [(delivery.ts - assignment.ts) / MINUTE for delivery, assignment in deliveries]
    late_fraction = mean(delivery.ts > assignment.deliver_by for delivery, assignment in deliveries)
    return DispatchResult(len(minutes), mean(minutes), quantiles(minutes, n=10)[-1], late_fraction)


def compare_policies(
    courier_count: int, orders_per_courier_hour: float, hours: float, day_count: int
) -> dict[str, list[DispatchResult]]:
    """Returns each policy's result for `hours` from 11:00 on each of `day_count` days, in the demo's city."""
    base = replace(DEMO_SCENARIO, couriers=courier_count, shifts=False, days=hours / 24)
    scenarios = [replace(base, start=base.start + day * DAY + 11 * HOUR) for day in range(day_count)]
    orders_per_hour = orders_per_courier_hour * courier_count
    return {
        name: [simulate_dispatch(scenario, orders_per_hour, get_cost) for scenario in scenarios]
        for name, get_cost in POLICIES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--couriers", type=int, default=60)
    parser.add_argument("--loads", type=float, nargs="+", default=[1.5, 2.5], help="orders per courier and hour")
    parser.add_argument("--hours", type=float, default=4)
    parser.add_argument("--days", type=int, default=5)
    args = parser.parse_args()
    rows = []
    for load in args.loads:
        for name, results in compare_policies(args.couriers, load, args.hours, args.days).items():
            order_counts, mean_minutes, p90_minutes, late_fractions = zip(*results, strict=True)
            minutes = [format_median_and_range(values, ".1f") for values in (mean_minutes, p90_minutes)]
            rows.append(
                [load, name, f"{sum(order_counts):,}", *minutes, format_median_and_range(late_fractions, ".0%")]
            )
    print(format_table(("load", "policy", "orders", "mean minutes to deliver", "p90", "late"), rows))


if __name__ == "__main__":
    main()
