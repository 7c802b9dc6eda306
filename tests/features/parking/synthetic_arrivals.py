"""Builds synthetic arrivals, one point a second, in meters from the destination."""

import random
from math import cos, radians

from curbcast.features.geo import METERS_PER_DEGREE
from curbcast.features.parking.mode_detection import UNKNOWN_SPEED, build_gps_trace
from curbcast.schemas.events import OrderEvent, Ping

# Monday, 4 March 2024, 12:00 UTC.
NOON_MS = 1_709_553_600_000
DESTINATION = (52.43, 13.53)


class ArrivalBuilder:
    def __init__(self, start=-1500 + 0j):
        self.points = [start]
        self.speeds = [0.0]

    @property
    def duration_s(self):
        return len(self.points) - 1

    def drive_to(self, *waypoints, speed_mps=10.0):
        for waypoint in waypoints:
            start = self.points[-1]
            step_count = max(round(abs(waypoint - start) / speed_mps), 1)
            self.points += [start + (waypoint - start) * step / step_count for step in range(1, step_count + 1)]
            self.speeds += [speed_mps] * step_count
        return self

    def walk_to(self, *waypoints):
        return self.drive_to(*waypoints, speed_mps=1.35)

    def wait_seconds(self, seconds):
        self.points += [self.points[-1]] * seconds
        self.speeds += [0.0] * seconds
        return self

    def build_trace(self, gap_s=5, speeds=True, noise_m=0.0, seed=0):
        rng = random.Random(seed)
        times = range(0, len(self.points), gap_s)
        points = [self.points[time_s] + complex(rng.gauss(0, noise_m), rng.gauss(0, noise_m)) for time_s in times]
        return build_gps_trace(
            list(map(float, times)), points, [self.speeds[time_s] if speeds else UNKNOWN_SPEED for time_s in times]
        )

    def build_pings(self, courier_id="c", start=NOON_MS, destination=DESTINATION, **trace_options):
        trace = self.build_trace(**trace_options)
        return [
            Ping(
                courier_id,
                start + 1 + round(time_s * 1000),
                *to_lat_lng(point, destination),
                None if speed < 0 else speed,
            )
            for time_s, point, speed, _ in trace.tolist()
        ]

    def build_events(self, order_id="o", courier_id="c", start=NOON_MS, destination=DESTINATION, **trace_options):
        return [
            make_assignment(order_id, courier_id, start, destination),
            *self.build_pings(courier_id, start, destination, **trace_options),
            OrderEvent("picked_up", order_id, start + 1000 + self.duration_s * 1000, courier_id),
        ]


def make_easy_arrival():
    return ArrivalBuilder().drive_to(-15 + 0j).wait_seconds(15).walk_to(0j).wait_seconds(60)


def make_hard_arrival():
    """The courier_id passes the destination, circles for 700 m, and walks 200 m back."""
    return (
        ArrivalBuilder()
        .drive_to(0j, 150 + 0j, 150 + 200j, 0 + 200j, -100 + 200j, 200j)
        .wait_seconds(15)
        .walk_to(0j)
        .wait_seconds(60)
    )


def to_lat_lng(point, destination=DESTINATION):
    lng = destination[1] + point.real / METERS_PER_DEGREE / cos(radians(destination[0]))
    return destination[0] + point.imag / METERS_PER_DEGREE, (lng + 180) % 360 - 180


def make_assignment(order_id, courier_id="c", ts=NOON_MS, destination=DESTINATION, **fields):
    return OrderEvent("assigned", order_id, ts, courier_id, *destination, **fields)
