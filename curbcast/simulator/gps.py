"""Samples noisy GPS pings from the couriers' route segments, one window at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from curbcast.schemas.events import Ping
from curbcast.schemas.ping_columns import PingColumns, build_ping_rows
from curbcast.simulator.city_map import COORDINATE_DECIMALS, CityMap, FloatArray
from curbcast.simulator.random_streams import RandomStream, create_rng
from curbcast.simulator.route_plan import Segment
from curbcast.simulator.scenario import Scenario

_SEGMENT_DTYPE = np.dtype([(name, np.int64 if name == "courier_index" else np.float64) for name in Segment._fields])


@dataclass(frozen=True)
class SimulatedPings:
    """Pings as columns, sorted by time and then by courier. `courier_indexes` index `courier_ids`."""

    courier_ids: list[str]
    courier_indexes: NDArray[np.int64]
    ts: NDArray[np.int64]
    lat: FloatArray
    lng: FloatArray
    speed_mps: FloatArray
    accuracy_m: FloatArray

    def to_columns(self) -> PingColumns:
        return PingColumns(build_ping_rows(self.courier_indexes, vars(self)), self.courier_ids)

    def to_events(self) -> list[Ping]:
        return self.to_columns().list_pings()


class GpsSimulator:
    """Each courier pings at a fixed period, with its own phase and its own typical position error."""

    def __init__(self, scenario: Scenario, city_map: CityMap, courier_ids: list[str]) -> None:
        self._scenario = scenario
        self._city_map = city_map
        self._courier_ids = courier_ids
        self._period_ms = max(1, round(scenario.ping_s * 1000))
        rng = create_rng(scenario.seed, RandomStream.GPS_DEVICES)
        self._phases_ms = rng.integers(self._period_ms, size=len(courier_ids))
        self._median_errors_m = rng.uniform(2, 6, size=len(courier_ids))
        self._segments = np.empty(0, _SEGMENT_DTYPE)

    def add_segments(self, segments: list[Segment], retain_from_ms: int) -> None:
        """Append `segments`, and drop every segment that ends at or before `retain_from_ms`."""
        combined = np.concatenate([self._segments, np.array(segments, _SEGMENT_DTYPE)])
        self._segments = combined[combined["end_s"] * 1000 > retain_from_ms]

    def generate_pings(self, start_ms: int, end_ms: int) -> SimulatedPings:
        """Return the pings from `start_ms` (inclusive) to `end_ms` (exclusive)."""
        ts, segments = self._schedule_pings(start_ms, end_ms)
        courier_indexes = segments["courier_index"]
        duration_s = segments["end_s"] - segments["start_s"]
        delta_x = segments["end_x"] - segments["start_x"]
        delta_y = segments["end_y"] - segments["start_y"]
        progress = (ts / 1000 - segments["start_s"]) / duration_s

        # One row of noise for each ping, so that a shorter window draws the same numbers for the same pings.
        rng = create_rng(self._scenario.seed, RandomStream.GPS_NOISE, start_ms)
        error_noise, y_noise, x_noise, speed_noise = rng.standard_normal((len(ts), 4), np.float32).T
        error_m = self._median_errors_m[courier_indexes] * np.exp(0.3 * error_noise)
        x: FloatArray = segments["start_x"] + delta_x * progress + error_m * x_noise
        y: FloatArray = segments["start_y"] + delta_y * progress + error_m * y_noise
        true_speed_mps = np.hypot(delta_x, delta_y) / duration_s
        return SimulatedPings(
            courier_ids=self._courier_ids,
            courier_indexes=courier_indexes,
            ts=ts,
            lat=self._city_map.to_latitude(y).round(COORDINATE_DECIMALS),
            lng=self._city_map.to_longitude(x).round(COORDINATE_DECIMALS),
            speed_mps=np.abs(true_speed_mps * (1 + 0.08 * speed_noise) + 0.2 * speed_noise).round(1),
            accuracy_m=(1.5 * error_m).round(),
        )

    def _schedule_pings(self, start_ms: int, end_ms: int) -> tuple[NDArray[np.int64], NDArray[np.void]]:
        """Return each ping's timestamp and the segment that contains it, sorted by time and then by courier."""
        segments = self._segments[self._segments["start_s"] * 1000 < end_ms]
        phases_ms = self._phases_ms[segments["courier_index"]]

        def compute_next_tick(time_s: FloatArray) -> NDArray[np.int64]:
            """A courier's tick `n` occurs at `n * period + phase`."""
            clipped_ms = np.clip(time_s * 1000, start_ms, end_ms)
            return np.asarray(np.ceil((clipped_ms - phases_ms) / self._period_ms), np.int64)

        first_ticks = compute_next_tick(segments["start_s"])
        ping_counts = compute_next_tick(segments["end_s"]) - first_ticks
        first_ping_indexes = np.cumsum(ping_counts) - ping_counts
        segment_indexes = np.repeat(np.arange(len(segments)), ping_counts)
        offsets_in_segment = np.arange(len(segment_indexes)) - first_ping_indexes[segment_indexes]
        ts = (first_ticks[segment_indexes] + offsets_in_segment) * self._period_ms + phases_ms[segment_indexes]
        order = np.argsort((ts - start_ms) * len(self._courier_ids) + segments["courier_index"][segment_indexes])
        return ts[order], segments.take(segment_indexes[order])
