"""Runs a scenario and yields its events in time order, in windows of bounded size."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from curbcast.schemas.batch import EventBatch, build_envelope, get_timestamp
from curbcast.schemas.events import InputEvent, OrderEvent, Report, RideEvent
from curbcast.schemas.settings import HOUR, SECOND
from curbcast.simulator.city_map import CityMap
from curbcast.simulator.fleet import FleetSimulator
from curbcast.simulator.gps import GpsSimulator, SimulatedPings
from curbcast.simulator.ride_requests import SLOT_MS, RideRequestGenerator
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.seasonality import DAY_S

_TARGET_EVENTS_PER_WINDOW = 20_000
# The approximate time between a courier's order events, which sizes the windows when pings are disabled.
_ORDER_EVENT_PERIOD_S = 400
_EVENTS_PER_RIDE = 2

type NonPingEvent = OrderEvent | RideEvent | Report


@dataclass(frozen=True)
class SimulationWindow:
    """The events from the previous window's end until `end_ms`. `non_ping_events` are in the engine's order."""

    end_ms: int
    pings: SimulatedPings
    non_ping_events: list[NonPingEvent]

    def merge_events(self) -> list[InputEvent]:
        return sorted([*self.pings.to_events(), *self.non_ping_events], key=get_timestamp)


def simulate_windows(scenario: Scenario, pings_from_ms: int = 0) -> Iterator[SimulationWindow]:
    """Yield the windows of `scenario`. Omit the pings before `pings_from_ms`, which changes no other event."""
    window_ms = _compute_window_ms(scenario)
    events_by_window: defaultdict[int, list[NonPingEvent]] = defaultdict(list)

    def buffer_event(event: NonPingEvent) -> None:
        events_by_window[(event.ts - scenario.start) // window_ms].append(event)

    city_map = CityMap(scenario)
    fleet = FleetSimulator(scenario, city_map, buffer_event)
    rides = RideRequestGenerator(scenario, city_map)
    gps = GpsSimulator(scenario, city_map, fleet.courier_ids)
    next_slot = scenario.start // SLOT_MS
    for window_index, start_ms in enumerate(range(scenario.start, scenario.end, window_ms)):
        end_ms = min(start_ms + window_ms, scenario.end)
        segments = fleet.plan_routes(until_s=end_ms / 1000)
        ping_start_ms = end_ms
        if scenario.ping_s:
            ping_start_ms = min(max(start_ms, pings_from_ms), end_ms)
            gps.add_segments(segments, retain_from_ms=ping_start_ms)
        while next_slot * SLOT_MS < end_ms:
            for event in rides.generate_events(next_slot):
                buffer_event(event)
            next_slot += 1
        non_ping_events = [event for event in events_by_window.pop(window_index, ()) if event.ts < end_ms]
        non_ping_events.sort(key=lambda event: build_envelope(event).sort_key)
        yield SimulationWindow(end_ms, gps.generate_pings(ping_start_ms, end_ms), non_ping_events)


def simulate_events(scenario: Scenario) -> Iterator[InputEvent]:
    """Yield the events of `scenario` in time order."""
    for window in simulate_windows(scenario):
        yield from window.merge_events()


def simulate_batches(scenario: Scenario) -> Iterator[EventBatch]:
    """Yield the events of `scenario` as engine batches, each with its window's end as the watermark."""
    for window in simulate_windows(scenario):
        envelopes = [build_envelope(event) for event in window.non_ping_events]
        yield EventBatch(window.pings.to_columns(), envelopes, window.end_ms)


def _compute_window_ms(scenario: Scenario) -> int:
    courier_events_per_s = scenario.couriers / (scenario.ping_s or _ORDER_EVENT_PERIOD_S)
    ride_events_per_s = _EVENTS_PER_RIDE * scenario.rides_per_day / DAY_S
    window_s = int(_TARGET_EVENTS_PER_WINDOW / (courier_events_per_s + ride_events_per_s or 1))
    return max(SECOND, min(HOUR, window_s * SECOND))
