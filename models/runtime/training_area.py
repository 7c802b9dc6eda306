"""The area that a model was trained on. The fallback answers for a point far outside it."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray

from curbcast.features.geo import METERS_PER_DEGREE, compute_distance_m
from curbcast.models.runtime.onnx_model import BoundingBox, DriftReference, ModelMetadata, OnnxModel
from curbcast.schemas.kernels import ArrayType, Float64Matrix, Int64Array, kernel

MAX_DISTANCE_KM = 100
_MAX_DISTANCE_M = MAX_DISTANCE_KM * 1000
_MAX_DISTANCE_DEGREES = _MAX_DISTANCE_M / METERS_PER_DEGREE
# A point that is this near to a box, both in latitude and in longitude, is certainly within the maximum distance.
_SAFE_MARGIN_DEGREES = 0.7 * _MAX_DISTANCE_DEGREES
# The training points in each grid cell of this size share one box.
_CELL_DEGREES = 0.1
_BOX_DECIMALS = 4
# The features that locate a training row in the models of release 0.1.0, which have no `area`.
_POINT_FEATURES = (("lat", "lng"), ("origin_lat", "origin_lng"), ("dest_lat", "dest_lng"))
_MAX_CONSTANT_DEVIATION_DEGREES = 1e-4

# A latitude and a longitude.
type Point = tuple[float, float]
type _PointsByRow = Annotated[NDArray[np.float64], ArrayType(np.float64, ndim=3)]


class AreaBuilder:
    """Collects training points into `ModelMetadata.area`."""

    def __init__(self) -> None:
        self._boxes_by_cell: dict[tuple[float, float], BoundingBox] = {}

    def add_points(self, points: Iterable[Point]) -> None:
        for lat, lng in points:
            cell = (lat // _CELL_DEGREES, lng // _CELL_DEGREES)
            south, west, north, east = self._boxes_by_cell.setdefault(cell, (lat, lng, lat, lng))
            if not (south <= lat <= north and west <= lng <= east):
                self._boxes_by_cell[cell] = (min(south, lat), min(west, lng), max(north, lat), max(east, lng))

    def build_area(self) -> list[BoundingBox]:
        """Return the boxes in the order of their first point, so the first is usually in the busiest region."""
        boxes = np.array(list(self._boxes_by_cell.values())).round(_BOX_DECIMALS).tolist()
        return [(south, west, north, east) for south, west, north, east in boxes]


def get_or_estimate_area(metadata: ModelMetadata) -> list[BoundingBox]:
    """Return the area of the model that `metadata` describes, or an empty list if it records no coordinates."""
    return metadata.area or _estimate_area(metadata)


def find_distant_rows(model: OnnxModel, points: ArrayLike) -> list[int]:
    """Return the indexes of the rows that have a point more than `MAX_DISTANCE_KM` from the area of `model`.

    `points` is shaped (rows, points, 2), with the latitude first. If the area is unknown, no row is distant.
    """
    points = np.ascontiguousarray(points, np.float64)
    if not points.size:
        return []
    row_indexes = np.empty(len(points), np.int64)
    row_count = _collect_distant_rows(model.get_constants(_load_boxes), points, row_indexes)
    return row_indexes[:row_count].tolist() if row_count else []


def _load_boxes(model: OnnxModel) -> Float64Matrix:
    return np.array(get_or_estimate_area(model.metadata), np.float64).reshape(-1, 4)


@kernel
def _collect_distant_rows(boxes: Float64Matrix, points: _PointsByRow, row_indexes: Int64Array) -> int:
    """Write the indexes of the distant rows of `points` to `row_indexes`, and return their number."""
    row_count = 0
    for row_index in range(len(points)):
        for point_index in range(points.shape[1]):
            if _is_distant(boxes, points[row_index, point_index, 0], points[row_index, point_index, 1]):
                row_indexes[row_count] = row_index
                row_count += 1
                break
    return row_count


def _is_distant(boxes: Float64Matrix, lat: float, lng: float) -> bool:
    for index in range(len(boxes)):
        south = boxes[index, 0]
        west = boxes[index, 1]
        north = boxes[index, 2]
        east = boxes[index, 3]
        lat_gap = min(max(lat, south), north) - lat
        # This also holds across the antimeridian.
        lng_gap = max(abs(((west + east) / 2 - lng + 180) % 360 - 180) - (east - west) / 2, 0.0)
        if abs(lat_gap) < _SAFE_MARGIN_DEGREES and lng_gap < _SAFE_MARGIN_DEGREES:
            return False
        if compute_distance_m(lat, lng, lat + lat_gap, lng + lng_gap) <= _MAX_DISTANCE_M:
            return False
    return len(boxes) > 0


def _estimate_area(metadata: ModelMetadata) -> list[BoundingBox]:
    """Derive the area from the drift references, or else from the feature medians of a pickup model's trees."""
    boxes = []
    for lat_name, lng_name in _POINT_FEATURES:
        if lat_name in metadata.references and lng_name in metadata.references:
            south, north = _estimate_range(metadata.references[lat_name])
            west, east = _estimate_range(metadata.references[lng_name])
            boxes.append((south, west, north, east))
    if not boxes and (trees := metadata.parameters.get("trees")):
        medians = dict(zip(metadata.inputs, trees["centres"], strict=True))
        if {"lat", "lng"} <= set(metadata.features):
            boxes.append((medians["lat"], medians["lng"], medians["lat"], medians["lng"]))
    return boxes


def _estimate_range(reference: DriftReference) -> tuple[float, float]:
    """Return the range of the central 99% of the training values, which is the middle third of `clip_range`."""
    min_mean = min(low for low, _ in reference.mean_ranges)
    max_mean = max(high for _, high in reference.mean_ranges)
    if max_mean - min_mean < _MAX_CONSTANT_DEVIATION_DEGREES:
        # The clip range of a constant feature has an arbitrary width.
        return min_mean, max_mean
    low, high = reference.clip_range
    third = (high - low) / 3
    return low + third, high - third
