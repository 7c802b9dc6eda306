"""S2 cells, numbered so that a neighboring cell is one addition away, and the time slots of a week."""

from functools import lru_cache
from math import atan2, copysign, cos, degrees, hypot, sin, sqrt

import s2cell

from curbcast.features.calendar import LocalCalendar
from curbcast.features.geo import RADIANS_PER_DEGREE

# A cell of this level is about 140 m across.
S2_LEVEL = 16
_LEAF_LEVEL = 30
_LEAF_BITS = _LEAF_LEVEL - S2_LEVEL
# A cell's number is (face, i, j). Each coordinate has a spare bit, so that an offset from a cell at the edge of a cube
# face cannot give the number of an unrelated cell.
_ROW_STRIDE = 1 << (S2_LEVEL + 1)
_FACE_STRIDE = _ROW_STRIDE * _ROW_STRIDE
# The 3 by 3 block around a cell, and the 5 by 5 block without its corners. Both include the cell itself.
ADJACENT_CELL_OFFSETS = tuple(i * _ROW_STRIDE + j for i in (-1, 0, 1) for j in (-1, 0, 1))
NEIGHBORHOOD_OFFSETS = tuple(i * _ROW_STRIDE + j for i in range(-2, 3) for j in range(-2, 3) if abs(i * j) < 4)

HOURS_PER_DAY = 24
# The 24 hours of a weekday, followed by the 24 hours of a weekend day.
TIME_SLOT_COUNT = 2 * HOURS_PER_DAY


@lru_cache(maxsize=1 << 13)
def get_s2_cell(lat: float, lng: float, level: int = S2_LEVEL) -> int:
    """Return the number of the cell at `level` that contains the point `lat`, `lng`.

    This is S2's projection onto a cube. `s2cell` also computes the Hilbert curve, which takes five times as long.
    """
    cos_lat = cos(lat * RADIANS_PER_DEGREE)
    x = cos_lat * cos(lng * RADIANS_PER_DEGREE)
    y = cos_lat * sin(lng * RADIANS_PER_DEGREE)
    z = sin(lat * RADIANS_PER_DEGREE)
    if abs(x) > abs(y) and abs(x) > abs(z):
        face, u, v = (0, y / x, z / x) if x > 0 else (3, z / x, y / x)
    elif abs(y) > abs(z):
        face, u, v = (1, -x / y, z / y) if y > 0 else (4, z / y, -x / y)
    else:
        face, u, v = (2, -x / z, -y / z) if z > 0 else (5, -y / z, -x / z)
    cells_per_edge = 1 << level
    row_stride = 2 * cells_per_edge
    i = _compute_cell_index(u, cells_per_edge)
    j = _compute_cell_index(v, cells_per_edge)
    return (face * row_stride + i) * row_stride + j


@lru_cache(maxsize=1 << 15)
def get_cell_token(cell: int) -> str:
    """Return the standard S2 token of the cell number `cell`."""
    cell_id = s2cell.s2_face_ij_to_cell_id(*_get_first_leaf(cell), S2_LEVEL)
    return str(s2cell.cell_id_to_token(cell_id))


@lru_cache(maxsize=1 << 12)
def get_cell_corners(cell: int) -> list[tuple[float, float]]:
    """Return the latitude and longitude of the four corners of `cell`."""
    face, i, j = _get_first_leaf(cell)
    max_offset = (1 << _LEAF_BITS) - 1
    corners = []
    for i_offset, j_offset in ((0, 0), (max_offset, 0), (max_offset, max_offset), (0, max_offset)):
        u = _compute_face_coordinate(i + i_offset)
        v = _compute_face_coordinate(j + j_offset)
        x, y, z = ((1, u, v), (-u, 1, v), (-u, -v, 1), (-1, -v, -u), (v, -1, -u), (v, u, -1))[face]
        corners.append((round(degrees(atan2(z, hypot(x, y))), 6), round(degrees(atan2(y, x)), 6)))
    return corners


def get_time_slot(calendar: LocalCalendar, ts: int) -> int:
    """Return the time slot of the epoch milliseconds `ts` in the time zone of `calendar`."""
    hour = calendar.get_minute_of_week(ts) // 60 % HOURS_PER_DAY
    return hour + HOURS_PER_DAY if calendar.is_weekend(ts) else hour


def _compute_cell_index(face_coordinate: float, cells_per_edge: int) -> int:
    """Apply S2's quadratic transform to `face_coordinate`, which lies between -1 and 1."""
    half_root = 0.5 * sqrt(1 + 3 * abs(face_coordinate))
    fraction = half_root if face_coordinate >= 0 else 1 - half_root
    return min(int(cells_per_edge * fraction), cells_per_edge - 1)


def _compute_face_coordinate(leaf_index: int) -> float:
    """Invert S2's quadratic transform, for the center of the leaf cell with `leaf_index` along one edge of a face."""
    offset = (leaf_index + 0.5) / (1 << _LEAF_LEVEL) - 0.5
    return copysign((4 * (0.5 + abs(offset)) ** 2 - 1) / 3, offset)


def _get_first_leaf(cell: int) -> tuple[int, int, int]:
    """Return the face, i and j of the leaf cell with the lowest coordinates in `cell`."""
    face, index_in_face = divmod(cell, _FACE_STRIDE)
    i, j = divmod(index_in_face, _ROW_STRIDE)
    return face, i << _LEAF_BITS, j << _LEAF_BITS
