"""A raster index that finds the zone containing a point."""

from itertools import product

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from curbcast.features.demand.zone_file import ZoneGeometry

_MIN_GRID_SIZE = 2
_MAX_GRID_SIZE = 1024
# Very long boundaries get a coarser grid, which bounds the work of rasterizing them.
_MAX_BOUNDARY_CELLS = 1_000_000
# Boundaries are sampled every half cell, so no boundary point is more than a quarter of a cell from a sample.
_SAMPLE_SPACING_CELLS = 0.5
_SAMPLE_RADIUS_CELLS = 0.26
# The side, in cells, of the blocks for which candidate zones are cached.
_BLOCK_SIZE = 16
_BOUNDARY_CELL = -1


class ZoneLocator:
    """Only a point in a cell on a boundary needs an exact test. Where zones overlap, the first in `geometries` wins."""

    def __init__(self, geometries: dict[str, ZoneGeometry]) -> None:
        # A cell holds an index into this list, whose last entry stands for "outside all zones".
        self._zone_ids = [*geometries, ""]
        self._tree = shapely.STRtree([geometry.shape for geometry in geometries.values()])
        shapes = self._tree.geometries
        shapely.prepare(shapes)
        self._west, self._south, east, north = shapely.total_bounds(shapes).tolist()
        origin = np.array([self._west, self._south])
        extent = np.array([east, north]) - origin
        unit_boundaries = shapely.transform(shapely.boundary(shapes), lambda points: (points - origin) / extent)
        boundary_length = shapely.length(unit_boundaries).sum()
        self._grid_size = int(np.clip(_MAX_BOUNDARY_CELLS / boundary_length, _MIN_GRID_SIZE, _MAX_GRID_SIZE))
        self._cells_per_lng, self._cells_per_lat = ((self._grid_size - 1) / extent).tolist()
        # A memoryview returns built-in integers, which saves creating a NumPy scalar on each lookup.
        self._cells = self._rasterize_zones(self._rasterize_boundaries(unit_boundaries)).data
        self._candidates_by_block: dict[tuple[int, int], list[tuple[str, BaseGeometry]]] = {}

    def find_zone(self, lat: float, lng: float) -> str:
        """Return the id of the zone that contains (`lat`, `lng`), or "" if there is none."""
        x = (lng - self._west) * self._cells_per_lng
        y = (lat - self._south) * self._cells_per_lat
        grid_size = self._grid_size
        if not (0 <= x < grid_size and 0 <= y < grid_size):
            return ""
        cell = self._cells[int(y) * grid_size + int(x)]
        if cell != _BOUNDARY_CELL:
            return self._zone_ids[cell]
        block = (int(x) // _BLOCK_SIZE, int(y) // _BLOCK_SIZE)
        if block not in self._candidates_by_block:
            self._candidates_by_block[block] = self._find_candidates(*block)
        for zone_id, shape in self._candidates_by_block[block]:
            if shapely.intersects_xy(shape, lng, lat):
                return zone_id
        return ""

    def find_zone_indexes(self, lats: NDArray[np.float64], lngs: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the index in `geometries` of the zone of each point (`lats`, `lngs`), or else their length."""
        x = (lngs - self._west) * self._cells_per_lng
        y = (lats - self._south) * self._cells_per_lat
        grid_size = self._grid_size
        is_inside = (x >= 0) & (x < grid_size) & (y >= 0) & (y < grid_size)
        outside_index = len(self._zone_ids) - 1
        indexes = np.full(len(lats), outside_index, np.intp)
        offsets = y[is_inside].astype(np.intp) * grid_size + x[is_inside].astype(np.intp)
        indexes[is_inside] = np.asarray(self._cells)[offsets]
        if len(rows := np.flatnonzero(indexes == _BOUNDARY_CELL)):
            indexes[rows] = outside_index
            point_indexes, zone_indexes = self._tree.query(shapely.points(lngs[rows], lats[rows]))
            rows = rows[point_indexes]
            is_match = shapely.intersects_xy(self._tree.geometries[zone_indexes], lngs[rows], lats[rows])
            np.minimum.at(indexes, rows[is_match], zone_indexes[is_match])
        return indexes

    def _rasterize_boundaries(self, unit_boundaries: NDArray[np.object_]) -> NDArray[np.bool_]:
        """Return a mask of the cells that `unit_boundaries`, which are scaled to the unit square, may touch."""
        max_index = self._grid_size - 1
        sampled_boundaries = shapely.segmentize(unit_boundaries, _SAMPLE_SPACING_CELLS / max_index)
        samples = shapely.get_coordinates(sampled_boundaries) * max_index
        min_columns, min_rows = (samples - _SAMPLE_RADIUS_CELLS).clip(0, max_index).astype(np.intp).T
        max_columns, max_rows = (samples + _SAMPLE_RADIUS_CELLS).clip(0, max_index).astype(np.intp).T
        is_boundary = np.zeros((self._grid_size, self._grid_size), bool)
        for rows, columns in product((min_rows, max_rows), (min_columns, max_columns)):
            is_boundary[rows, columns] = True
        return is_boundary

    def _rasterize_zones(self, is_boundary: NDArray[np.bool_]) -> NDArray[np.int16]:
        """Return each cell's index in `_zone_ids`, or `_BOUNDARY_CELL`, in row-major order.

        A row's run of cells between two boundaries lies in one zone, so only its first cell is tested.
        """
        starts_run = np.ones_like(is_boundary)
        starts_run[:, 1:] = is_boundary[:, 1:] != is_boundary[:, :-1]
        run_offsets = np.flatnonzero(starts_run)
        is_boundary_run = is_boundary.ravel()[run_offsets]
        rows, columns = np.divmod(run_offsets, self._grid_size)
        lngs = self._west + (columns + 0.5) / self._cells_per_lng
        lats = self._south + (rows + 0.5) / self._cells_per_lat
        run_values = np.full(len(run_offsets), len(self._zone_ids) - 1, np.int16)
        # In reverse, so that an earlier zone overwrites a later one.
        for zone_index, shape in reversed(list(enumerate(self._tree.geometries))):
            _, south, _, north = shape.bounds
            runs = slice(*lats.searchsorted([south, north]))
            run_values[runs][shapely.intersects_xy(shape, lngs[runs], lats[runs])] = zone_index
        run_values[is_boundary_run] = _BOUNDARY_CELL
        return np.repeat(run_values, np.diff(run_offsets, append=is_boundary.size))

    def _find_candidates(self, block_column: int, block_row: int) -> list[tuple[str, BaseGeometry]]:
        """Return the id and shape of each zone that intersects the block, padded by one cell, in file order."""
        first_column = block_column * _BLOCK_SIZE
        first_row = block_row * _BLOCK_SIZE
        box = shapely.box(
            xmin=self._west + (first_column - 1) / self._cells_per_lng,
            ymin=self._south + (first_row - 1) / self._cells_per_lat,
            xmax=self._west + (first_column + _BLOCK_SIZE + 1) / self._cells_per_lng,
            ymax=self._south + (first_row + _BLOCK_SIZE + 1) / self._cells_per_lat,
        )
        zone_indices = sorted(self._tree.query(box, "intersects"))
        return [(self._zone_ids[index], self._tree.geometries[index]) for index in zone_indices]
