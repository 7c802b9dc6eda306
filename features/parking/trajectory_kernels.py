"""The arrays that hold the trajectories, and the kernels that record pings in them and read them back."""

from math import cos, hypot, isnan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE
from curbcast.features.parking.arrival import RADII_M, SEARCH_RADIUS_M
from curbcast.features.parking.mode_detection import UNKNOWN_SPEED, GpsTrace
from curbcast.features.state.array_table import RowLayout
from curbcast.schemas.kernels import ArrayType, Int32Array, kernel
from curbcast.schemas.settings import MINUTE

# A fix is the seconds, meters east and meters north relative to the trajectory's origin, and the reported speed.
_FIX_SIZE = 4
FIXES_PER_PAGE = 8
_PAGE_SIZE = FIXES_PER_PAGE * _FIX_SIZE
MAX_PAGES = 24
MAX_CACHED_STOPS = 4
SAMPLE_INTERVAL_MS = 4000
_MAX_SAMPLE_INTERVAL_MS = 8 * SAMPLE_INTERVAL_MS
_MAX_ACCURACY_M = 75.0
_OUTER_RADIUS_M = max(RADII_M)
_RECORDING_RADIUS_M = _OUTER_RADIUS_M + 50.0
# Upper bounds on the straight-line speed towards a stop: over the last `_URBAN_DISTANCE_M`, and before that.
_URBAN_DISTANCE_M = 1000.0
_MAX_URBAN_M_PER_MS = 0.017
_MAX_HIGHWAY_M_PER_MS = 0.033
# The distance used when the courier has no pending stop. It postpones `next_timer_ms` indefinitely.
_NO_STOP_DISTANCE_M = 1e12
# Allows for the rounding of a fix's time to a 32-bit float.
_TIME_TOLERANCE_S = 0.001
NO_TRAJECTORY = -1

# The recording state of a courier with pending stops. It is stored again after each recorded ping, so it holds only
# the newest fixes. The older ones are in pages, which rarely change.
TRAJECTORY_LAYOUT = RowLayout(
    stored_fields=(
        # Earlier pings are skipped.
        ("next_timer_ms", "<i8", 0),
        # 0 while the courier is not near a stop.
        ("started_at_ms", "<i8", 0),
        # The last ping that was checked before the recording. Its location is the origin of the fixes.
        ("last_checked_ms", "<i8", 0),
        ("lat", "<f8", 0.0),
        ("lng", "<f8", 0.0),
        ("meters_per_lng_degree", "<f8", 0.0),
        ("sample_interval_ms", "<i4", SAMPLE_INTERVAL_MS),
        ("page_count", "i1", 0),
        ("fix_count", "i1", 0),
        ("fixes", ("<f4", _PAGE_SIZE), 0.0),
    ),
    transient_fields=(
        # Indexes into the pool of pages.
        ("page_slots", ("<i4", MAX_PAGES), 0),
        # The number of pages in the last checkpoint, and how many leading ones have not changed since.
        ("stored_page_count", "i1", 0),
        ("unchanged_page_count", "i1", 0),
        ("has_page_changes", "?", False),
        # The latitude and longitude of each pending stop, valid while `has_stops` is set. If `stop_count`
        # exceeds `MAX_CACHED_STOPS`, they are only those nearest to the next ping.
        ("has_stops", "?", False),
        ("stop_count", "<i4", 0),
        ("stops", ("<f8", 2 * MAX_CACHED_STOPS), 0.0),
    ),
)
# Slot 0 of the pool holds no page. It heads the list of free slots, which ends with a `next_free_slot` of 0.
PAGE_DTYPE = np.dtype([("fixes", "<f4", _PAGE_SIZE), ("next_free_slot", "<i4")])

type _Trajectories = Annotated[NDArray[np.void], ArrayType(TRAJECTORY_LAYOUT.dtype)]
type _Pages = Annotated[NDArray[np.void], ArrayType(PAGE_DTYPE)]


@kernel
def record_pings(
    pings: AcceptedPings, start: int, end: int, trajectory_slots: Int32Array, trajectories: _Trajectories, pages: _Pages
) -> int:
    """Record those of `pings[start:end]` whose couriers are near a stop. `trajectory_slots` is indexed by their slots.

    Return `end`, or the index of a ping that first needs its courier's current stops or a free slot in `pages`.
    """
    for index in range(start, end):
        ping = pings[index]
        slot = trajectory_slots[ping["slot"]]
        if slot == NO_TRAJECTORY:
            continue
        row = trajectories[slot]
        ts = ping["ts"]
        if ts < row["next_timer_ms"] or ping["accuracy_m"] > _MAX_ACCURACY_M:
            continue
        row["is_dirty"] = True
        distance_m = 0.0
        if not row["started_at_ms"] or row["fix_count"] == FIXES_PER_PAGE - 1:
            if not row["has_stops"] or not pages[0]["next_free_slot"]:
                return index
            meters_per_lng_degree = row["meters_per_lng_degree"]
            if not row["started_at_ms"]:
                meters_per_lng_degree = cos(ping["lat"] * RADIANS_PER_DEGREE) * METERS_PER_DEGREE
            distance_m = _measure_nearest_stop_m(row, ping["lat"], ping["lng"], meters_per_lng_degree)
            if not row["started_at_ms"] and not _start_recording_if_near(row, ping, distance_m, meters_per_lng_degree):
                continue
        point = project_point(ping["lat"], ping["lng"], row["lat"], row["lng"], row["meters_per_lng_degree"])
        fixes = row["fixes"]
        offset = row["fix_count"] * _FIX_SIZE
        fixes[offset] = (ts - row["started_at_ms"]) / 1000
        fixes[offset + 1] = point.real
        fixes[offset + 2] = point.imag
        fixes[offset + 3] = UNKNOWN_SPEED if isnan(ping["speed_mps"]) else ping["speed_mps"]
        row["fix_count"] += 1
        if distance_m > SEARCH_RADIUS_M:
            _stop_recording(row, pages)
        elif row["fix_count"] == FIXES_PER_PAGE:
            _append_page(row, pages)
        row["next_timer_ms"] = ts + row["sample_interval_ms"]
    return end


@kernel
def take_trace(trajectories: _Trajectories, slot: int, pages: _Pages, end_time_s: float, trace: GpsTrace) -> int:
    """Move the fixes up to `end_time_s` of the trajectory in `slot` to `trace`, and stop its recording.

    Return their number. Later fixes exist if live pings run ahead of the order's events.
    """
    row = trajectories[slot]
    fix_count = 0
    for index in range(row["page_count"] * FIXES_PER_PAGE + row["fix_count"]):
        page_index = index // FIXES_PER_PAGE
        fixes = pages[row["page_slots"][page_index]]["fixes"] if page_index < row["page_count"] else row["fixes"]
        offset = index % FIXES_PER_PAGE * _FIX_SIZE
        if fixes[offset] > end_time_s + _TIME_TOLERANCE_S:
            break
        trace[index]["time_s"] = fixes[offset]
        trace[index]["point"] = complex(fixes[offset + 1], fixes[offset + 2])
        trace[index]["speed_mps"] = fixes[offset + 3]
        fix_count += 1
    _stop_recording(row, pages)
    row["next_timer_ms"] = 0
    row["is_dirty"] = True
    return fix_count


def project_point(
    lat: float, lng: float, origin_lat: float, origin_lng: float, meters_per_lng_degree: float
) -> complex:
    """Return `lat`, `lng` as meters east + meters north * 1j from the origin, also across the antimeridian."""
    east_m = ((lng - origin_lng + 180) % 360 - 180) * meters_per_lng_degree
    return complex(east_m, (lat - origin_lat) * METERS_PER_DEGREE)


def _measure_nearest_stop_m(row: Any, lat: float, lng: float, meters_per_lng_degree: float) -> float:
    if row["stop_count"] > MAX_CACHED_STOPS:
        row["stop_count"] = MAX_CACHED_STOPS
        row["has_stops"] = False
    stops = row["stops"]
    min_distance_m = _NO_STOP_DISTANCE_M
    for index in range(row["stop_count"]):
        point = project_point(stops[2 * index], stops[2 * index + 1], lat, lng, meters_per_lng_degree)
        min_distance_m = min(min_distance_m, hypot(point.real, point.imag))
    return min_distance_m


def _start_recording_if_near(row: Any, ping: Any, distance_m: float, meters_per_lng_degree: float) -> bool:
    """Return whether the recording started. If not, set the timer to the earliest time when it could."""
    is_near = distance_m <= _RECORDING_RADIUS_M
    if is_near and 0 < ping["ts"] - row["last_checked_ms"] <= MINUTE:
        # With sparse pings, the previous ping may be the only fix that shows the drive. Its other values are 0.
        row["started_at_ms"] = row["last_checked_ms"]
        row["fixes"][_FIX_SIZE - 1] = UNKNOWN_SPEED
        row["fix_count"] = 1
        return True
    row["last_checked_ms"] = ping["ts"]
    row["lat"] = ping["lat"]
    row["lng"] = ping["lng"]
    row["meters_per_lng_degree"] = meters_per_lng_degree
    if is_near:
        row["started_at_ms"] = ping["ts"]
    else:
        remaining_m = distance_m - _OUTER_RADIUS_M
        urban_m = min(remaining_m, _URBAN_DISTANCE_M)
        min_travel_ms = urban_m / _MAX_URBAN_M_PER_MS + (remaining_m - urban_m) / _MAX_HIGHWAY_M_PER_MS
        row["next_timer_ms"] = ping["ts"] + int(min_travel_ms)
    return is_near


def _append_page(row: Any, pages: _Pages) -> None:
    """Move the newest fixes to a free page, and halve the trajectory if it is then full."""
    page_slots = row["page_slots"]
    page_slots[row["page_count"]] = pages[0]["next_free_slot"]
    page = pages[pages[0]["next_free_slot"]]
    pages[0]["next_free_slot"] = page["next_free_slot"]
    for offset in range(_PAGE_SIZE):
        page["fixes"][offset] = row["fixes"][offset]
    row["fix_count"] = 0
    row["page_count"] += 1
    row["has_page_changes"] = True
    if row["page_count"] < MAX_PAGES:
        return
    # Drop every second fix or, at the maximum sample interval, the older half.
    kept_size = MAX_PAGES // 2 * _PAGE_SIZE
    drops_older_half = row["sample_interval_ms"] >= _MAX_SAMPLE_INTERVAL_MS
    for target in range(kept_size):
        source = target + (kept_size if drops_older_half else (target // _FIX_SIZE + 1) * _FIX_SIZE)
        value = pages[page_slots[source // _PAGE_SIZE]]["fixes"][source % _PAGE_SIZE]
        pages[page_slots[target // _PAGE_SIZE]]["fixes"][target % _PAGE_SIZE] = value
    if not drops_older_half:
        row["sample_interval_ms"] *= 2
    _truncate_pages(row, pages, MAX_PAGES // 2)


def _stop_recording(row: Any, pages: _Pages) -> None:
    row["started_at_ms"] = 0
    row["last_checked_ms"] = 0
    row["sample_interval_ms"] = SAMPLE_INTERVAL_MS
    row["fix_count"] = 0
    for offset in range(_PAGE_SIZE):
        row["fixes"][offset] = 0
    _truncate_pages(row, pages, 0)


def _truncate_pages(row: Any, pages: _Pages, page_count: int) -> None:
    """Free all but the first `page_count` pages of the trajectory `row`, and have those stored again."""
    for index in range(page_count, row["page_count"]):
        page_slot = row["page_slots"][index]
        # A loaded trajectory has no page slots until its pages are attached.
        if page_slot:
            pages[page_slot]["next_free_slot"] = pages[0]["next_free_slot"]
            pages[0]["next_free_slot"] = page_slot
    row["page_count"] = page_count
    row["unchanged_page_count"] = 0
    row["has_page_changes"] = True
