"""The feature encoder of the trip networks. It is exported with them, so the ONNX file takes natural units."""

from math import cos, pi, radians
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from curbcast.features.geo import METERS_PER_DEGREE
from curbcast.models.training.scaler import QuantileScaler
from curbcast.models.trip import columns
from curbcast.models.trip.columns import select_column, select_columns

MINUTES_PER_DAY = 1440
DAYS_PER_WEEK = 7

_MAX_REQUEST_TYPES = 64
# An optional feature or a request type is used only if it occurs this often in training.
_MIN_OCCURRENCES = 20
# Standardization divides by at least this, so that it does not amplify the noise in a nearly constant column.
_MIN_STD = 0.2
# One row in this many is clipped as an outlier, at each end of a column's range.
_ROWS_PER_OUTLIER = 2000
# Added to both durations of a ratio, so that the ratio of two very short ones is not extreme.
_RATIO_OFFSET_S = 60.0
# Both bounds must be floats: the ONNX exporter fails on a clamp with one int bound and one float bound.
_LOG_ROUTE_RATIO_BOUNDS = (-2.0, 2.5)
_MAX_LOG_CURRENT_ETA_RATIO = 2
# The city may become slower than it ever was in training, so its slowdowns have only this wide bound.
_MAX_SLOWDOWN = 1
_POSITION_UNIT_KM = 3
# These keep the logarithm and the heading of a trip of zero length finite.
_LOG_DISTANCE_OFFSET_KM = 0.1
_HEADING_OFFSET_KM = 0.02
# The cosine and the sine of three harmonics.
_HEADING_FEATURE_COUNT = 6
_CYCLES_PER_DAY = (1.0, 2.0, 3.0, 4.0)
# Traffic before 04:00 belongs to the previous day's evening.
_DAY_START_MINUTE = 240
_SUNDAY = 6.0


class EncodedFeatures(NamedTuple):
    # The logarithm of the base estimate in seconds, which is the router's or else the one from the distance.
    log_base: Tensor
    # Kilometres north and east of the center, for the origin and then the destination.
    points: Tensor
    # Standardized.
    numeric: Tensor
    # Fourier features of the time of day and of the heading, and the one-hot weekday.
    cyclical: Tensor
    # One-hot; all 0 for a missing or unseen type.
    request_types: Tensor
    # The logarithm of `current_eta_s` over the base estimate, and 1; two zeros if it is missing.
    current_eta: Tensor

    def get_heading_features(self) -> Tensor:
        """Return the columns of `cyclical` that describe the heading."""
        return self.cyclical.narrow(1, 2 * len(_CYCLES_PER_DAY), _HEADING_FEATURE_COUNT)

    def compute_rotated_points(self) -> Tensor:
        """Return `points` rotated by 45°, for models that split or bucket each axis separately."""
        north, east = self.points.unflatten(1, (2, 2)).unbind(2)
        return torch.cat([north + east, north - east], 1)

    def build_tree_inputs(self) -> Tensor:
        """Return one matrix for the trees."""
        return torch.cat(
            [self.numeric, self.cyclical, self.request_types, self.current_eta, self.compute_rotated_points()], 1
        )


class _UnscaledFeatures(NamedTuple):
    log_base: Tensor
    points: Tensor
    numeric: Tensor
    slowdowns: Tensor
    cyclical: Tensor


class TripFeatureEncoder(nn.Module):
    """Clips every feature to its range in training, so that an untrained weight never affects a prediction."""

    def __init__(self, x: Tensor, weekend_days: list[int]) -> None:
        """Fit the encoder to the feature matrix `x`. In `weekend_days`, 0 is Monday."""
        super().__init__()
        lat, lng = select_columns(x, ["origin_lat", "origin_lng"]).nanmedian(0).values.tolist()
        self.center = torch.tensor([lat, lng] * 2)
        self.km_per_degree = torch.tensor([1, cos(radians(lat))] * 2) * METERS_PER_DEGREE / 1000
        self.point_bounds = _compute_bounds(self._project_points(x))
        self.has_route_eta = _is_frequent(select_column(x, "route_eta_s"))
        self.has_current_eta = _is_frequent(select_column(x, "current_eta_s"))
        self.request_type_codes = _build_type_vocabulary(select_column(x, "request_type"))
        self.mean_city_slowdowns = select_columns(x, columns.CITY_SLOWDOWNS).nanmean(0).nan_to_num()
        self.mean_router_slowdowns = select_columns(x, columns.ROUTER_SLOWDOWNS).nanmean(0).nan_to_num()
        self.fourier_frequencies = torch.tensor([_CYCLES_PER_DAY]) * 2 * pi / MINUTES_PER_DAY
        self.weekdays = torch.arange(float(DAYS_PER_WEEK))[None]
        self.weekend_flags = torch.tensor([[float(day in weekend_days)] for day in range(DAYS_PER_WEEK)])

        unscaled = self._compute_unscaled_features(x)
        self.numeric_bounds = _compute_bounds(unscaled.numeric)
        self.numeric_mean, self.numeric_scale = _fit_standardization(unscaled.numeric.clamp(*self.numeric_bounds))
        self.cyclical_bounds = unscaled.cyclical.aminmax(dim=0)
        self.cyclical_mean, self.cyclical_scale = _fit_standardization(unscaled.cyclical)
        self.slowdown_scale = (unscaled.slowdowns.abs().amax(0) > 0) / _MIN_STD
        self.generic_scaler = None
        self.generic_columns = columns.list_generic_columns(x.shape[1])
        if self.generic_columns:
            self.generic_scaler = QuantileScaler(x[:, self.generic_columns].numpy())

    @override
    def forward(self, x: Tensor) -> EncodedFeatures:
        """Encode the feature matrix `x`."""
        unscaled = self._compute_unscaled_features(x)
        numeric = [
            (unscaled.numeric.clamp(*self.numeric_bounds) - self.numeric_mean) * self.numeric_scale,
            unscaled.slowdowns.clamp(-_MAX_SLOWDOWN, _MAX_SLOWDOWN) * self.slowdown_scale,
        ]
        if self.generic_scaler is not None:
            numeric.append(self.generic_scaler(x.index_select(1, torch.tensor(self.generic_columns))))
        return EncodedFeatures(
            log_base=unscaled.log_base,
            points=unscaled.points,
            numeric=torch.cat(numeric, 1),
            cyclical=(unscaled.cyclical.clamp(*self.cyclical_bounds) - self.cyclical_mean) * self.cyclical_scale,
            request_types=(select_column(x, "request_type") == self.request_type_codes).float(),
            current_eta=self._encode_current_eta(select_column(x, "current_eta_s"), unscaled.log_base),
        )

    def _encode_current_eta(self, current_eta_s: Tensor, log_base: Tensor) -> Tensor:
        is_present = current_eta_s > 0
        log_ratio = torch.where(is_present, current_eta_s, 1.0).log() - log_base
        log_ratio = log_ratio.clamp(-_MAX_LOG_CURRENT_ETA_RATIO, _MAX_LOG_CURRENT_ETA_RATIO)
        is_used = is_present.float() * float(self.has_current_eta)
        return torch.cat([log_ratio, torch.ones_like(log_ratio)], 1) * is_used

    def _project_points(self, x: Tensor) -> Tensor:
        return (select_columns(x, columns.COORDINATES) - self.center) * self.km_per_degree

    def _compute_unscaled_features(self, x: Tensor) -> _UnscaledFeatures:
        x = x.masked_fill(x.isnan(), 0)
        distance_eta_s = select_column(x, "distance_eta_s")
        route_eta_s = select_column(x, "route_eta_s")
        has_route = (route_eta_s > 0).float() * float(self.has_route_eta)
        route_ratio = (route_eta_s + _RATIO_OFFSET_S) / (distance_eta_s + _RATIO_OFFSET_S)
        log_route_ratio = route_ratio.log().clamp(*_LOG_ROUTE_RATIO_BOUNDS) * has_route
        log_base = distance_eta_s.log() + log_route_ratio

        points = self._project_points(x)
        origin, destination = points.split(2, dim=1)
        displacement = destination - origin
        distance_km = (displacement * displacement).sum(1, keepdim=True).sqrt()
        points = points.clamp(*self.point_bounds)
        geometry = torch.cat([points / _POSITION_UNIT_KM, displacement], 1)

        # Without evidence, as in a new deployment, the slowdowns are imputed with their mean in training.
        city_evidence = select_column(x, "city_evidence")
        router_evidence = select_column(x, "router_evidence")
        city_slowdowns = (select_columns(x, columns.CITY_SLOWDOWNS) - self.mean_city_slowdowns) * city_evidence
        router_slowdowns = (select_columns(x, columns.ROUTER_SLOWDOWNS) - self.mean_router_slowdowns) * router_evidence

        numeric = [
            geometry.sign() * (geometry.abs() + 1).log(),
            (distance_km + _LOG_DISTANCE_OFFSET_KM).log(),
            log_base,
            log_route_ratio,
            has_route,
            select_columns(x, ["city_evidence", *columns.CELL_SLOWDOWNS, *columns.SPEED_CHANGES]),
        ]
        heading = displacement / (distance_km + _HEADING_OFFSET_KM)
        return _UnscaledFeatures(
            log_base=log_base,
            points=points,
            numeric=torch.cat(numeric, 1),
            slowdowns=torch.cat([city_slowdowns, router_slowdowns * has_route], 1),
            cyclical=self._compute_cyclical_features(select_column(x, "minute_of_week"), heading),
        )

    def _compute_cyclical_features(self, minute_of_week: Tensor, heading: Tensor) -> Tensor:
        phases = minute_of_week * self.fourier_frequencies
        weekday = ((minute_of_week - _DAY_START_MINUTE) / MINUTES_PER_DAY).floor()
        weekday = torch.where(weekday < 0, _SUNDAY, weekday)
        # The second and fourth harmonics of the heading fit a street grid of any orientation.
        north, east = heading.split(1, dim=1)
        cos2 = north * north - east * east
        sin2 = 2 * north * east
        cos4 = cos2 * cos2 - sin2 * sin2
        sin4 = 2 * cos2 * sin2
        one_hot_weekday = (weekday == self.weekdays).float()
        is_weekend = one_hot_weekday @ self.weekend_flags
        return torch.cat([phases.sin(), phases.cos(), heading, cos2, sin2, cos4, sin4, one_hot_weekday, is_weekend], 1)


def _is_frequent(optional_feature: Tensor) -> bool:
    return bool((optional_feature > 0).sum() >= _MIN_OCCURRENCES)


def _build_type_vocabulary(request_types: Tensor) -> Tensor:
    """Return the most frequent `request_types` and -1, which matches no code and keeps the result from being empty."""
    codes, counts = request_types[request_types > 0].unique(return_counts=True)
    indices = counts.argsort(descending=True, stable=True)[:_MAX_REQUEST_TYPES]
    return torch.cat([codes[indices][counts[indices] >= _MIN_OCCURRENCES], torch.tensor([-1.0])])


def _compute_bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum of each column of `values`, without outliers."""
    sorted_values = values.sort(0).values
    outlier_count = len(values) // _ROWS_PER_OUTLIER
    return sorted_values[outlier_count].clone(), sorted_values[-1 - outlier_count].clone()


def _fit_standardization(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse standard deviation of each column of `values`."""
    return values.mean(0), 1 / values.std(0).clamp(min=_MIN_STD)
