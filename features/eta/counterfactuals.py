"""The scenarios that an explanation compares: an order's situation, with some of its aspects at their reference."""

from collections.abc import Collection
from math import isnan, nan

import numpy as np
from msgspec.structs import replace

from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.scenarios import Scenario, ScenarioOrder
from curbcast.features.eta.snapshot_layout import ASSIGNMENT_COLUMNS
from curbcast.features.eta.snapshots import POSITION_COLUMNS

DISTANCE = "distance"
OTHER_STOPS = "other_stops"
POSITION_AGE = "position_age"
CURRENT_ETA = "current_eta"

# A router's 0 would mean that it found no route.
_REFERENCE_ROUTE_ETA_S = 1.0


class Counterfactuals:
    """Varies `scenario`, whose last order is the explained one. `request` is that order's real request."""

    def __init__(self, scenario: Scenario, request: EtaRequests) -> None:
        self._scenario = scenario
        self._now = int(request["now"].item())
        # A ping, a stop or an arrival. All three are NaN if the courier's location is unknown.
        self._position_ms, self._lat, self._lng = (request[name].item() for name in POSITION_COLUMNS)
        differs_from_reference = {
            DISTANCE: True,
            OTHER_STOPS: len(scenario.orders) > 1,
            POSITION_AGE: self._position_ms < self._now,
            CURRENT_ETA: scenario.orders[-1].order.current_eta_s is not None,
        }
        # The groups that can affect the ETA.
        self.groups = [group for group, differs in differs_from_reference.items() if differs]

    def build_scenario(self, reference_groups: Collection[str]) -> Scenario:
        """Return the scenario in which `reference_groups` are at their reference, and the others are real."""
        scenario = self._scenario
        *other_orders, (order, packed_context, fallback_eta_ms) = scenario.orders
        context = np.frombuffer(packed_context).copy()
        is_position_current = POSITION_AGE in reference_groups or isnan(self._position_ms)
        position_ms = self._now if is_position_current else int(self._position_ms)
        if DISTANCE in reference_groups:
            if order.picked_up_at:
                order = replace(order, lat=order.dropoff_lat, lng=order.dropoff_lng)
            elif order.dropoff_lat is not None:
                order = replace(order, dropoff_lat=order.lat, dropoff_lng=order.lng)
            if order.route_eta_s:
                order = replace(order, route_eta_s=_REFERENCE_ROUTE_ETA_S)
                context[ASSIGNMENT_COLUMNS.index("route_eta_s")] = _REFERENCE_ROUTE_ETA_S
            scenario = replace(scenario, ping=(position_ms, order.lat, order.lng), has_motion=False)
        elif reference_groups and not isnan(self._position_ms):
            # The position may be an arrival at another order's pickup, which must not move when that order is removed.
            scenario = replace(scenario, ping=(position_ms, self._lat, self._lng))
        if CURRENT_ETA in reference_groups:
            order = replace(order, current_eta_s=None)
            context[ASSIGNMENT_COLUMNS.index("current_eta_at")] = nan
        if OTHER_STOPS in reference_groups:
            other_orders = []
        return replace(scenario, orders=[*other_orders, ScenarioOrder(order, context.tobytes(), fallback_eta_ms)])
