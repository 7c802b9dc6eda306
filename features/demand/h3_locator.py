"""Finds the H3 cells of many points at once, which the H3 library can only do one at a time."""

from functools import lru_cache
from itertools import product

import h3
import numpy as np
from numpy.typing import NDArray

# A tile's side is about 100 m, so about a tenth of the tiles are on the boundary of a cell of 5 square kilometres.
_TILES_PER_DEGREE = 1024
_ROW_STRIDE = 361 * _TILES_PER_DEGREE
# Covers the slight curvature of a cell's edges in degrees.
_TILE_MARGIN = 0.01
_MAX_CACHED_TILES = 200_000


class H3Locator:
    """A cell is convex, so it contains each grid tile whose corners it contains. Other points are tested singly."""

    def __init__(self, resolution: int) -> None:
        self._resolution = resolution
        self._get_tile_cell = lru_cache(_MAX_CACHED_TILES)(self._find_tile_cell)

    def find_cells(self, lats: NDArray[np.float64], lngs: NDArray[np.float64]) -> tuple[list[str], NDArray[np.intp]]:
        """Return cell ids, which may repeat, and the index into them of each point (`lats`, `lngs`)."""
        rows = ((lats + 90) * _TILES_PER_DEGREE).astype(np.int64)
        columns = ((lngs + 180) * _TILES_PER_DEGREE).astype(np.int64)
        tiles, indexes = np.unique(rows * _ROW_STRIDE + columns, return_inverse=True)
        cells = list(map(self._get_tile_cell, tiles.tolist()))
        is_on_boundary = ~np.fromiter(map(bool, cells), bool, len(cells))[indexes]
        indexes[is_on_boundary] = len(cells) + np.arange(np.count_nonzero(is_on_boundary))
        points = zip(lats[is_on_boundary].tolist(), lngs[is_on_boundary].tolist(), strict=True)
        cells += [h3.latlng_to_cell(lat, lng, self._resolution) for lat, lng in points]
        return cells, indexes

    def _find_tile_cell(self, tile: int) -> str:
        """Return the cell that contains all of `tile`, or "" if there is none."""
        row, column = divmod(tile, _ROW_STRIDE)
        cells = {
            h3.latlng_to_cell(
                (row + north) / _TILES_PER_DEGREE - 90, (column + east) / _TILES_PER_DEGREE - 180, self._resolution
            )
            for north, east in product((-_TILE_MARGIN, 1 + _TILE_MARGIN), repeat=2)
        }
        return cells.pop() if len(cells) == 1 else ""
