"""ETAs of scheduled orders, whose `pickup_by` is further ahead than a model can be expected to extrapolate."""

from math import isnan

import numpy as np

from curbcast.features.fleet.rows import Order
from curbcast.schemas.kernels import Float64Array, ReadOnlyFloat32Matrix, kernel
from curbcast.schemas.settings import HOUR

# With `pickup_by` more than this after its assignment, an order is always scheduled.
_SCHEDULED_LEAD_MS = 18 * HOUR
# From this shorter lead on, it is scheduled if the estimate is under `_MIN_PLAUSIBLE_FRACTION` of the remaining time.
_POSSIBLY_SCHEDULED_LEAD_MS = 4 * HOUR
_MIN_PLAUSIBLE_FRACTION = 0.25
# The pickup is expected this long before `pickup_by`.
_DEADLINE_MARGIN_S = 600.0
# The expected error is linear in the ETA.
_SCALE_SLOPE = 0.005
_SCALE_INTERCEPT_S = 600.0
_NO_COLUMN = -1


def is_scheduled(order: Order) -> bool:
    """Return whether the time to the pickup of `order` reflects its booking, and not the courier or the place."""
    return order.pickup_by is not None and order.pickup_by - order.assigned_at > _SCHEDULED_LEAD_MS


def find_schedule_columns(feature_names: tuple[str, ...]) -> tuple[int, int, int, int]:
    """Return the column arguments of `raise_scheduled_estimates` for a matrix of `feature_names`."""
    find_column = feature_names.index
    leg_column = find_column("fallback_leg_s") if "fallback_leg_s" in feature_names else _NO_COLUMN
    return find_column("pickup_by_s"), find_column("elapsed_s"), find_column("current_eta_s"), leg_column


@kernel
def raise_scheduled_estimates(
    eta_s: Float64Array,
    scale_s: Float64Array,
    x: ReadOnlyFloat32Matrix,
    pickup_by_column: int,
    elapsed_column: int,
    current_eta_column: int,
    leg_column: int,
) -> bool:
    """Raise each scheduled order's `eta_s` to shortly before its deadline, and return whether there was one.

    The columns come from `find_schedule_columns`, and index `x`. An order with a `current_eta_s` is raised to that
    instead. A delivery is expected `fallback_leg_s` later.
    """
    is_any_raised = False
    for index in range(len(x)):
        pickup_by_s = x[index, pickup_by_column]
        current_eta_s = x[index, current_eta_column]
        # In float32, which rounds away the errors of both features if the lead equals a threshold.
        lead_ms = (pickup_by_s + x[index, elapsed_column]) * np.float32(1000)
        scheduled_s = pickup_by_s - _DEADLINE_MARGIN_S if isnan(current_eta_s) else current_eta_s
        if leg_column != _NO_COLUMN:
            scheduled_s += x[index, leg_column]
        is_implausible = lead_ms > _SCHEDULED_LEAD_MS or eta_s[index] < _MIN_PLAUSIBLE_FRACTION * pickup_by_s
        if lead_ms > _POSSIBLY_SCHEDULED_LEAD_MS and is_implausible and eta_s[index] < scheduled_s:
            eta_s[index] = scheduled_s
            scale_s[index] = _SCALE_SLOPE * scheduled_s + _SCALE_INTERCEPT_S
            is_any_raised = True
    return is_any_raised
