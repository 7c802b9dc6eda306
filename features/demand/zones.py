"""The registry of zones in use: it resolves a request's zone ids, and assigns the indices that the counters use."""

from collections.abc import Sequence

import h3
import msgspec
import numpy as np
import shapely
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.h3_locator import H3Locator
from curbcast.features.demand.zone_file import ZoneGeometry, read_zone_geometries
from curbcast.features.demand.zone_locator import ZoneLocator
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.schemas.demand import ZoneState, escape_zone
from curbcast.schemas.events import MAX_ZONES, RideEvent
from curbcast.schemas.kernels import Float64Array

# Hexagons of about 5 square kilometres.
H3_RESOLUTION = 7
_H3_CELL_ID_LENGTH = 15
_MICRODEGREES_PER_DEGREE = 1_000_000
_CENTER_DECIMALS = 6
_OUTLINE_DECIMALS = 5
_OUTLINE_TOLERANCE_DEGREES = 1e-4


class ZoneRow(Struct, array_like=True, frozen=True, gc=False):
    index: int
    # The start of the newest interval that uses the zone.
    updated_at_ms: int
    # The requests' points, summed as integer microdegrees so that the sums do not depend on their order.
    point_count: int = 0
    lat_sum: int = 0
    lng_sum: int = 0

    def compute_mean_point(self) -> tuple[float, float]:
        """Return the mean latitude and longitude. `point_count` must be positive."""
        divisor = self.point_count * _MICRODEGREES_PER_DEGREE
        return self.lat_sum / divisor, self.lng_sum / divisor


class ZoneRegistry:
    def __init__(self, context: ProcessingContext) -> None:
        self._diagnostic_counts = context.diagnostic_counts
        # The zones of the `--zones` file by id; empty without a file.
        self.geometries = read_zone_geometries(context.settings)
        self._locator = ZoneLocator(self.geometries) if self.geometries else None
        self._h3_locator = H3Locator(H3_RESOLUTION)
        # The zone of all the points outside the file's polygons.
        self.outside_zone_id = "outside"
        while self.outside_zone_id in self.geometries:
            self.outside_zone_id += "_"
        self.rows = context.tables.create_table("zones", ZoneRow)
        # By zone index, with "" at an unused index. They are tuples so that a snapshot can share them.
        self.ids: tuple[str, ...] = ()
        self.escaped_ids: tuple[str, ...] = ()
        # None until the first `collect_updates`, which publishes every zone.
        self._changed_ids: set[str] | None = None

    def rebuild_index(self) -> None:
        """Rebuild `ids` and `escaped_ids` from `rows`."""
        id_by_index = {row.index: zone_id for zone_id, row in self.rows.items()}
        self.ids = tuple(id_by_index.get(index, "") for index in range(max(id_by_index, default=-1) + 1))
        self.escaped_ids = tuple(map(escape_zone, self.ids))

    def resolve_zone_id(self, lat: float | None, lng: float | None, event_zone_id: str | None) -> str:
        """Return the zone of a request's origin or destination, which has a point, an `event_zone_id` or both.

        The polygon that contains (`lat`, `lng`) takes precedence, then `event_zone_id`, then the point's H3 cell.
        """
        if lat is None or lng is None:
            assert event_zone_id is not None
            return event_zone_id
        if self._locator is None:
            return event_zone_id or h3.latlng_to_cell(lat, lng, H3_RESOLUTION)
        if zone_id := self._locator.find_zone(lat, lng):
            return zone_id
        return event_zone_id if event_zone_id and event_zone_id in self.geometries else self.outside_zone_id

    def resolve_zone_ids(self, lats: Float64Array, lngs: Float64Array) -> tuple[list[str], NDArray[np.intp]]:
        """`resolve_zone_id` for the points (`lats`, `lngs`). Return zone ids, and each point's index into them."""
        if self._locator is None:
            return self._h3_locator.find_cells(lats, lngs)
        return [*self.geometries, self.outside_zone_id], self._locator.find_zone_indexes(lats, lngs)

    def has_capacity(self, zone_ids: set[str]) -> bool:
        """Return whether the registry stays within `MAX_ZONES` if it registers `zone_ids`."""
        return len(self.rows) + sum(zone_id not in self.rows for zone_id in zone_ids) <= MAX_ZONES

    def register_zone(self, zone_id: str, start: int) -> int:
        """Record that the interval at `start` uses `zone_id`, and return the zone's index."""
        row = self.rows.get(zone_id)
        if row is None:
            return self._add_zone(zone_id, start)
        if start > row.updated_at_ms:
            self.rows.put_row(zone_id, replace(row, updated_at_ms=start))
        return row.index

    def record_request_points(self, request: RideEvent) -> None:
        """Add the points of `request` to the means of the registered zones that it names, which have no polygons."""
        if request.origin_zone and request.origin_lat is not None and request.origin_lng is not None:
            self._record_point(request.origin_zone, request.origin_lat, request.origin_lng)
        if request.dest_zone and request.dest_lat is not None and request.dest_lng is not None:
            self._record_point(request.dest_zone, request.dest_lat, request.dest_lng)

    def expire_zones(self, retention_start_ms: int) -> None:
        """Free the indices of the zones that only intervals before `retention_start_ms` used."""
        expired_ids = [zone_id for zone_id, row in self.rows.items() if row.updated_at_ms < retention_start_ms]
        if expired_ids:
            self.remove_zones(expired_ids)
            self._diagnostic_counts["expired zones"] += len(expired_ids)

    def remove_zones(self, zone_ids: Sequence[str]) -> None:
        """Free the indices of `zone_ids`, which no counter may use any more."""
        for zone_id in zone_ids:
            self.rows.remove_row(zone_id)
            self._mark_changed(zone_id)
        self.rebuild_index()

    def get_geometry(self, zone_id: str) -> ZoneGeometry | None:
        """Return the polygons or the H3 hexagon of `zone_id`, else the mean point of its requests, else None."""
        if zone_id in self.geometries:
            return self.geometries[zone_id]
        if is_h3_cell(zone_id):
            hexagon = shapely.Polygon([(lng, lat) for lat, lng in h3.cell_to_boundary(zone_id)])
            return ZoneGeometry(hexagon, name=None, numeric_properties={})
        row = self.rows.get(zone_id)
        if row and row.point_count:
            lat, lng = row.compute_mean_point()
            return ZoneGeometry(shapely.Point(lng, lat), name=None, numeric_properties={})
        return None

    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        """Add the changes to the `zones` hash since the last call to `updates`."""
        if self._changed_ids is None:
            # The zones file may have changed since the hash was written.
            updates.deleted_keys.append("zones")
            self._changed_ids = {*self.geometries, *self.rows}
        for zone_id in self._changed_ids:
            if zone_id in self.rows or zone_id in self.geometries:
                updates.hash_fields["zones"][zone_id] = msgspec.json.encode(self._build_zone_state(zone_id))
            else:
                updates.deleted_hash_fields["zones"].append(zone_id)
        self._changed_ids.clear()

    def _build_zone_state(self, zone_id: str) -> ZoneState:
        row = self.rows.get(zone_id)
        if row and row.point_count and zone_id not in self.geometries:
            lat, lng = row.compute_mean_point()
            return ZoneState(
                name=None, lat=round(lat, _CENTER_DECIMALS), lng=round(lng, _CENTER_DECIMALS), outline=None
            )
        geometry = self.get_geometry(zone_id)
        if geometry is None:
            return ZoneState(name=None, lat=None, lng=None, outline=None)
        center = geometry.shape.centroid
        if not geometry.shape.contains(center):
            center = geometry.shape.point_on_surface()
        simplified = geometry.shape.simplify(_OUTLINE_TOLERANCE_DEGREES)
        outline = shapely.transform(simplified, lambda vertices: vertices.round(_OUTLINE_DECIMALS))
        return ZoneState(
            name=geometry.name,
            lat=round(center.y, _CENTER_DECIMALS),
            lng=round(center.x, _CENTER_DECIMALS),
            outline=outline.__geo_interface__,
        )

    def _add_zone(self, zone_id: str, start: int) -> int:
        has_unused_index = len(self.ids) > len(self.rows)
        index = self.ids.index("") if has_unused_index else len(self.ids)
        self.rows.put_row(zone_id, ZoneRow(index=index, updated_at_ms=start))
        self.ids = _replace_or_append(self.ids, index, zone_id)
        self.escaped_ids = _replace_or_append(self.escaped_ids, index, escape_zone(zone_id))
        self._mark_changed(zone_id)
        if self.geometries and zone_id not in self.geometries and zone_id != self.outside_zone_id:
            self._diagnostic_counts["zone ids not in the zones file"] += 1
        return index

    def _record_point(self, zone_id: str, lat: float, lng: float) -> None:
        row = self.rows[zone_id]
        updated_row = ZoneRow(
            index=row.index,
            updated_at_ms=row.updated_at_ms,
            point_count=row.point_count + 1,
            lat_sum=row.lat_sum + round(lat * _MICRODEGREES_PER_DEGREE),
            lng_sum=row.lng_sum + round(lng * _MICRODEGREES_PER_DEGREE),
        )
        self.rows.put_row(zone_id, updated_row)
        self._mark_changed(zone_id)

    def _mark_changed(self, zone_id: str) -> None:
        if self._changed_ids is not None:
            self._changed_ids.add(zone_id)


def is_h3_cell(zone_id: str) -> bool:
    return len(zone_id) == _H3_CELL_ID_LENGTH and zone_id.isascii() and zone_id.isalnum() and h3.is_valid_cell(zone_id)


def _replace_or_append(items: tuple[str, ...], index: int, item: str) -> tuple[str, ...]:
    return (*items[:index], item, *items[index + 1 :])
