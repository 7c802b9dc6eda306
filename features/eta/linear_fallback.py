"""The fallback for the time to a courier's stop: a linear model with positive coefficients, trained online."""

from collections.abc import Iterator
from math import exp, isnan, log, sqrt

import msgspec
import numpy as np
from msgspec import Struct

from curbcast.features.state.registry import StateRegistry
from curbcast.schemas.kernels import Float64Array, kernel
from curbcast.schemas.settings import HOUR

# The kilometres to the stop, the square roots of the counts of other waiting and of other carried orders, and the
# hours until the stop's deadline.
type FallbackFeatures = tuple[float, float, float, float]

_DEFAULT_DISTANCE_KM = 1.5
# A longer straight-line distance is more likely a wrong position.
MAX_DISTANCE_M = 50_000.0
_INITIAL_S_PER_KM = 180.0
_MAX_DEADLINE_HOURS = 24.0
# The learning rate decays with the sample count as `_LEARNING_RATE_SCALE / (count + _LEARNING_RATE_OFFSET)`.
_LEARNING_RATE_SCALE = 8
_LEARNING_RATE_OFFSET = 16
_MIN_LEARNING_RATE = 0.02
# The gradient is clipped at this log ratio of label to prediction, so the model converges to the median.
_HUBER_DELTA = 0.3
_MIN_COEFFICIENT_S = 5.0
_MAX_COEFFICIENT_S = 6 * 3600.0
# However old the courier's position is, this fraction of the predicted work is assumed to remain.
_MIN_REMAINING_FRACTION = 0.3
# The key of the only row in the fallback's table.
_ROW_KEY = "city"


class LinearFallbackModel(Struct, array_like=True, frozen=True, gc=False):
    """A stored row. `coefficients_s` holds the intercept, then the seconds for one unit of each feature."""

    sample_count: int = 0
    coefficients_s: tuple[float, ...] = (180.0, _INITIAL_S_PER_KM, 120.0, 120.0, 720.0)


_INITIAL_MODEL = LinearFallbackModel()


class LinearFallback:
    """Only a courier's owner knows their distance to a stop, so each worker trains on its own couriers."""

    def __init__(self, tables: StateRegistry, table_name: str) -> None:
        self._models = tables.create_table(table_name, LinearFallbackModel)
        # A copy of the stored coefficients, for kernels.
        self.coefficients_s = np.array(_INITIAL_MODEL.coefficients_s)

    def load_coefficients(self) -> None:
        """Copy the stored coefficients to `coefficients_s`."""
        self.coefficients_s[:] = self._models.get(_ROW_KEY, _INITIAL_MODEL).coefficients_s

    def partial_fit(self, features: FallbackFeatures, duration_s: float) -> None:
        """Take one gradient step towards the label `duration_s` for `features`."""
        sample_count = self._models.get(_ROW_KEY, _INITIAL_MODEL).sample_count
        _update_coefficients(self.coefficients_s, sample_count, duration_s, *features)
        self._models.put_row(_ROW_KEY, LinearFallbackModel(sample_count + 1, tuple(self.coefficients_s.tolist())))

    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        """Return the stored model, if there is one, as `SeedListener.export_seeds` does."""
        return ((key, msgspec.msgpack.encode(model)) for key, model in self._models.items())

    def apply_seed(self, key: str, payload: bytes) -> None:
        """Adopt the model in `payload` if it has seen more samples than the one stored under `key`."""
        seeded = msgspec.msgpack.decode(payload, type=LinearFallbackModel)
        if seeded.sample_count > self._models.get(key, _INITIAL_MODEL).sample_count:
            self._models.put_row(key, seeded)
            self.load_coefficients()


def predict_duration_s(coefficients_s: Float64Array, features: FallbackFeatures, unobserved_s: float) -> float:
    """Return the seconds until the stop that `coefficients_s` give for `features`.

    `unobserved_s` is how long the courier has had the order since their last known position.
    """
    distance_km, waiting, carried, deadline_hours = features
    work_s: float = (
        coefficients_s[0] + coefficients_s[1] * distance_km + coefficients_s[2] * waiting + coefficients_s[3] * carried
    )
    if unobserved_s > 0:
        work_s = max(work_s - unobserved_s, work_s * _MIN_REMAINING_FRACTION)
    deadline_s: float = coefficients_s[4] * deadline_hours
    return work_s + deadline_s


@kernel
def _update_coefficients(
    coefficients_s: Float64Array,
    sample_count: int,
    duration_s: float,
    distance_km: float,
    waiting: float,
    carried: float,
    deadline_hours: float,
) -> None:
    """Change each of `coefficients_s` by a factor that grows with its share of the prediction."""
    prediction_s = predict_duration_s(coefficients_s, (distance_km, waiting, carried, deadline_hours), 0.0)
    gradient = max(-1.0, min(1.0, log(duration_s / prediction_s) / _HUBER_DELTA))
    learning_rate = max(_MIN_LEARNING_RATE, _LEARNING_RATE_SCALE / (sample_count + _LEARNING_RATE_OFFSET))
    step = gradient * learning_rate / prediction_s
    for index, value in enumerate((1.0, distance_km, waiting, carried, deadline_hours)):
        coefficient_s = coefficients_s[index] * exp(step * coefficients_s[index] * value)
        coefficients_s[index] = max(_MIN_COEFFICIENT_S, min(coefficient_s, _MAX_COEFFICIENT_S))


def clamp_remaining_s(remaining_s: float, current_estimate_s: float) -> float:
    """Return `remaining_s`, the first ETA minus the elapsed time, clamped to half to all of `current_estimate_s`."""
    return max(current_estimate_s / 2, min(remaining_s, current_estimate_s))


def count_down_current_eta_s(current_eta_s: float, elapsed_s: float, current_estimate_s: float) -> float:
    """Return the user's own `current_eta_s` minus `elapsed_s`, the time since the assignment that gave it.

    The result is at least half of `current_eta_s` or half of `current_estimate_s`, whichever is less.
    """
    return max(current_eta_s - max(elapsed_s, 0.0), min(current_eta_s, current_estimate_s) / 2)


def convert_route_to_distance_m(route_eta_s: float, observed_s: float, distance_m: float) -> float:
    """Return the distance that the initial model covers in the remainder of `route_eta_s`.

    The coefficient of the distance thus learns the router's bias. The courier's last position is `observed_s` after
    the assignment, and `distance_m` from the pickup. If it is later than the assignment, the result is at least that.
    """
    route_m = (route_eta_s - observed_s) / _INITIAL_S_PER_KM * 1000
    return max(route_m, 0.0 if isnan(distance_m) else distance_m) if observed_s > 0 else route_m


def build_fallback_features(
    distance_m: float, waiting_count: float, carried_count: float, until_deadline_ms: float
) -> FallbackFeatures:
    """Return the model's inputs. `distance_m` is NaN without a position, and `until_deadline_ms` without a deadline."""
    distance_km = _DEFAULT_DISTANCE_KM if isnan(distance_m) else distance_m / 1000
    deadline_hours = until_deadline_ms / HOUR if until_deadline_ms > 0 else 0.0
    return distance_km, sqrt(waiting_count), sqrt(carried_count), min(deadline_hours, _MAX_DEADLINE_HOURS)
