"""Packs an arrival or a parking report into a few bytes, which sort by time and contain no courier id.

Redis state and seeds hold these bytes, so their layout is part of the state format.
"""

import struct
from typing import Any

import mmh3
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.features.parking.arrival import MEASURE_NAMES, Arrival
from curbcast.features.parking.cells import get_s2_cell
from curbcast.schemas.events import Report

# The values of `ParkingObservation.kind`: an arrival, or a report with either answer.
ARRIVAL = 0
EASY = 1
LIMITED = 2
# The leading bytes that identify an observation: its time and its hashed id.
ID_BYTES = 16
MICRODEGREES_PER_DEGREE = 1_000_000

# The fields of `ParkingObservation`. A report has only this header.
_HEADER = struct.Struct(">qQQiiBHH")
# An arrival continues with its parking location, in meters east and north of the destination, and its measures.
_ARRIVAL = struct.Struct(f"{_HEADER.format}{2 + len(MEASURE_NAMES)}e")
_ARRIVAL_DTYPE = np.dtype(
    [
        ("time_id_and_cell", "V24"),
        ("destination", ">i4", 2),
        ("kind_and_totals", "V5"),
        ("parking_location", ">f2", 2),
        ("measures", ">f2", len(MEASURE_NAMES)),
    ]
)
# Values are clipped to fit a 16-bit float or integer.
_MAX_MEASURE = 30_000.0


class ParkingObservation(Struct, frozen=True, order=True, gc=False):
    """An observation's header. `micro_lat` and `micro_lng` locate the destination, in microdegrees."""

    ts: int
    id: int
    cell: int
    micro_lat: int
    micro_lng: int
    kind: int
    extra_s: int
    walk_m: int

    @classmethod
    def from_bytes(cls, packed: bytes) -> ParkingObservation:
        """Read the header of the observation `packed`."""
        return cls(*_HEADER.unpack_from(packed))


def pack_arrival(observation_id: str, ts: int, lat: float, lng: float, arrival: Arrival) -> bytes:
    """Pack `arrival`, which ended at the destination `lat`, `lng` at `ts`. `observation_id` identifies repeats."""
    location = arrival.parking_location
    extra_s = arrival.extra_s
    measures = arrival.measures
    if max(measures) > _MAX_MEASURE:
        extra_s = min(extra_s, _MAX_MEASURE)
        measures = [min(measure, _MAX_MEASURE) for measure in measures]
    identity = _build_identity(observation_id, ts, lat, lng)
    walk_m = abs(location)
    return _ARRIVAL.pack(*identity, ARRIVAL, round(extra_s), round(walk_m), location.real, location.imag, *measures)


def pack_report(report: Report) -> bytes:
    """Pack `report`, with no extra time and no walking distance."""
    kind = LIMITED if report.answer == "limited" else EASY
    return _HEADER.pack(*_build_identity(report.report_id, report.ts, report.lat, report.lng), kind, 0, 0)


def unpack_arrivals(arrivals: list[bytes]) -> NDArray[Any]:
    """Return `arrivals` as a record array with the fields `destination`, `parking_location` and `measures`."""
    return np.frombuffer(b"".join(arrivals), _ARRIVAL_DTYPE)


def _build_identity(observation_id: str, ts: int, lat: float, lng: float) -> tuple[int, int, int, int, int]:
    """Return the header fields from `ts` to `micro_lng`."""
    id_hash, _ = mmh3.mmh3_x64_128_utupledigest(observation_id.encode(errors="surrogatepass"))
    micro_lat = round(lat * MICRODEGREES_PER_DEGREE)
    micro_lng = round(lng * MICRODEGREES_PER_DEGREE)
    return ts, id_hash, get_s2_cell(lat, lng), micro_lat, micro_lng
