"""The kernels that decide which pings to accept, and move the couriers' positions to them."""

from typing import Any

from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.courier_routes import AWAITS_POSITION, NO_POSITION, OTHER_WORKER, UNRESOLVED, RouteRows
from curbcast.features.fleet.positions import PositionRows
from curbcast.features.geo import METERS_PER_DEGREE, compute_distance_m
from curbcast.features.operator import NEVER
from curbcast.schemas.kernels import Int64Array, kernel
from curbcast.schemas.ping_columns import PingRows
from curbcast.schemas.settings import DAY

MAX_SPEED_MPS = 70.0
GPS_TOLERANCE_M = 300.0
_TOLERANCE_DEGREES = GPS_TOLERANCE_M / METERS_PER_DEGREE
_TOLERANCE_DEGREES_SQUARED = _TOLERANCE_DEGREES**2
_MAX_DEGREES_PER_MS = MAX_SPEED_MPS / 1000 / METERS_PER_DEGREE
# A ping that is further behind the watermark comes from a clock that was reset, and not from a backfill.
_MAX_PING_LAG_MS = 10 * 365 * DAY

# The `skipped` array begins with a count for each of these outcomes. The indexes of the misrouted pings follow.
MISROUTED = 0
NO_FIX = 1
RESET_CLOCK = 2
IMPOSSIBLE_JUMP = 3
_ERASED = 4
SKIP_OUTCOME_COUNT = 5
_USABLE = -1


@kernel
def advance_positions(
    pings: PingRows,
    start: int,
    until_ms: int,
    watermark_ms: int,
    routes: RouteRows,
    positions: PositionRows,
    accepted: AcceptedPings,
    accepted_count: int,
    skipped: Int64Array,
) -> tuple[int, int, int]:
    """Apply `pings` from index `start`, except those that are stale, unusable, or imply an impossible jump.

    Stop at the first ping that is later than `until_ms`, has an unresolved route, or needs a new position. Return its
    index, its time or `NEVER`, and the new `accepted_count`, which is the number of rows in use in `accepted`.
    """
    for index in range(start, len(pings)):
        ping = pings[index]
        ts = ping["ts"]
        lat = ping["lat"]
        lng = ping["lng"]
        route = routes[ping["courier_index"]]
        slot = route["slot"]
        if ts > until_ms or slot == UNRESOLVED:
            return index, ts, accepted_count
        outcome = _classify_ping(ts, lat, lng, watermark_ms, route["erased_at_ms"])
        if slot < 0:
            if outcome == _USABLE:
                if slot != OTHER_WORKER:
                    return index, ts, accepted_count
                outcome = MISROUTED
                skipped[SKIP_OUTCOME_COUNT + skipped[MISROUTED]] = index
            skipped[outcome] += 1
            continue
        position = positions[slot]
        north = lat - position["lat"]
        east = lng - position["lng"]
        # The coordinates break a tie, so that the order of arrival never does.
        if ts < position["ts"] or (ts == position["ts"] and (north < 0 or (north == 0 and east <= 0))):
            continue
        if north * north + east * east > _TOLERANCE_DEGREES_SQUARED:
            if outcome != _USABLE:
                skipped[outcome] += 1
                continue
            if position["ts"] and not _is_plausible_jump(
                position["ts"], position["lat"], position["lng"], ts, lat, lng
            ):
                position["is_dirty"] = True
                fix_ms = position["unconfirmed_ms"]
                fix_lat = position["unconfirmed_lat"]
                fix_lng = position["unconfirmed_lng"]
                # An implausible jump is accepted once the very next ping confirms it.
                if (
                    fix_ms < position["ts"]
                    or fix_ms == ts
                    or not _is_plausible_jump(fix_ms, fix_lat, fix_lng, ts, lat, lng)
                ):
                    position["unconfirmed_ms"] = ts
                    position["unconfirmed_lat"] = lat
                    position["unconfirmed_lng"] = lng
                    skipped[IMPOSSIBLE_JUMP] += 1
                    continue
                position["unconfirmed_ms"] = 0
                if fix_ms > ts:
                    # The confirming ping is the older of the two.
                    _move_position(position, fix_ms, fix_lat, fix_lng)
                    continue
        _move_position(position, ts, lat, lng)
        row = accepted[accepted_count]
        row["ts"] = ts
        row["lat"] = lat
        row["lng"] = lng
        row["speed_mps"] = ping["speed_mps"]
        row["accuracy_m"] = ping["accuracy_m"]
        row["row_index"] = index
        row["slot"] = slot
        row["shard"] = position["shard"]
        accepted_count += 1
    return len(pings), NEVER, accepted_count


@kernel
def find_new_couriers(
    pings: PingRows, start: int, until_ms: int, watermark_ms: int, routes: RouteRows, courier_indexes: Int64Array
) -> int:
    """Find the owned couriers without a position who have a usable ping from index `start` up to `until_ms`.

    Write each once to `courier_indexes`, and return their number.
    """
    courier_count = 0
    for index in range(start, len(pings)):
        ping = pings[index]
        if ping["ts"] > until_ms:
            break
        route = routes[ping["courier_index"]]
        outcome = _classify_ping(ping["ts"], ping["lat"], ping["lng"], watermark_ms, route["erased_at_ms"])
        if route["slot"] == NO_POSITION and outcome == _USABLE:
            route["slot"] = AWAITS_POSITION
            courier_indexes[courier_count] = ping["courier_index"]
            courier_count += 1
    return courier_count


def _classify_ping(ts: int, lat: float, lng: float, watermark_ms: int, erased_at_ms: int) -> int:
    if lat == 0 and lng == 0:
        return NO_FIX
    if ts < watermark_ms - _MAX_PING_LAG_MS:
        return RESET_CLOCK
    return _ERASED if ts <= erased_at_ms else _USABLE


def _move_position(position: Any, ts: int, lat: float, lng: float) -> None:
    position["ts"] = ts
    position["lat"] = lat
    position["lng"] = lng
    position["is_dirty"] = True
    if ts > position["updated_at_ms"]:
        position["updated_at_ms"] = ts


def _is_plausible_jump(from_ms: int, from_lat: float, from_lng: float, ts: int, lat: float, lng: float) -> bool:
    max_degrees = _TOLERANCE_DEGREES + abs(ts - from_ms) * _MAX_DEGREES_PER_MS
    return compute_distance_m(from_lat, from_lng, lat, lng) <= max_degrees * METERS_PER_DEGREE
