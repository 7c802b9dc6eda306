"""Keeps the Redis hash `<prefix>:parking` current, by scoring a few cells in each checkpoint."""

from collections.abc import Callable
from itertools import islice
from typing import override

import msgspec

from curbcast.features.listeners import OnlineStoreListener, Stage
from curbcast.features.parking.cells import get_cell_corners, get_cell_token
from curbcast.features.parking.parking_operator import ParkingOperator
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.models.parking.online_evaluator import LevelPredictions
from curbcast.models.parking.predictor import OBSERVATION_COUNT_NAMES, ParkingFeatureBatch
from curbcast.models.parking.rewards import LEVELS
from curbcast.schemas.parking import PARKING_KEY, ParkingCell
from curbcast.schemas.settings import MINUTE

CELL_BATCH_SIZE = 8
# A level also depends on neighboring cells and on the time, so every cell is rescored at this interval.
RESCORE_INTERVAL_MS = 10 * MINUTE
_TOTAL_NAMES = (*OBSERVATION_COUNT_NAMES, "all_always_extra_s", "all_always_walk_m")
_encode_json = msgspec.json.Encoder().encode


class ParkingMapPublisher(OnlineStoreListener):
    """Has no checkpointed state: a cell is deleted from the hash by the checkpoint that drops its last observation."""

    name = "parking-map"
    stage = Stage.PUBLICATION

    def __init__(
        self,
        operator: ParkingOperator,
        score_batch: Callable[[ParkingFeatureBatch], LevelPredictions],
        get_model_id: Callable[[], str | None],
    ) -> None:
        """`score_batch` runs the active model, whose id `get_model_id` returns; None until the models are known."""
        self._operator = operator
        self._store = operator.observation_store
        self._score_batch = score_batch
        self._get_model_id = get_model_id
        self._changed_cells: set[int] = set()
        # Changed cells that await scoring, in insertion order.
        self._queued_cells: dict[int, None] = {}
        # The cells that the current pass over the whole map has yet to score, and that pass's interval and model id.
        self._unscanned_cells: list[int] = []
        self._scan_key: tuple[int, str] | None = None
        self._store.subscribe_to_changes(self._changed_cells.add)

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        for cell in self._changed_cells:
            if cell in self._store.cells:
                self._queued_cells[cell] = None
            else:
                updates.deleted_hash_fields[PARKING_KEY].append(get_cell_token(cell))
        self._changed_cells.clear()
        if (model_id := self._get_model_id()) is None:
            return
        # Seeded or newly published observations can be ahead of the watermark.
        now_ms = max(self._operator.context.watermark_ms, self._store.latest_observation_ms)
        scan_key = (now_ms // RESCORE_INTERVAL_MS, model_id)
        if not self._unscanned_cells and scan_key != self._scan_key:
            self._unscanned_cells = list(self._store.cells)
            self._scan_key = scan_key
        if cells := self._take_next_cells():
            updates.hash_fields[PARKING_KEY].update(self._render_cells(cells, now_ms))

    def _take_next_cells(self) -> list[int]:
        # Half of each batch is reserved for the scan, so that frequently changing cells cannot starve it.
        cells = list(islice(self._queued_cells, CELL_BATCH_SIZE // 2))
        while self._unscanned_cells and len(cells) < CELL_BATCH_SIZE:
            cells.append(self._unscanned_cells.pop())
        for cell in cells:
            self._queued_cells.pop(cell, None)
        return [cell for cell in cells if cell in self._store.cells]

    def _render_cells(self, cells: list[int], now_ms: int) -> dict[str, bytes]:
        centroids = [self._store.spatial_aggregator.get_centroid(cell) for cell in cells]
        features = ParkingFeatureBatch([self._operator.build_features(lat, lng, now_ms) for lat, lng in centroids])
        predictions = self._score_batch(features)
        totals = features.sums.select_columns(_TOTAL_NAMES).tolist()
        fields = {}
        for index, cell in enumerate(cells):
            lat, lng = centroids[index]
            arrival_weight, report_weight, total_extra_s, total_walk_m = totals[index]
            arrival_count = round(arrival_weight)
            value = ParkingCell(
                cell=get_cell_token(cell),
                ts=now_ms,
                level=LEVELS[predictions.level_indexes[index]],
                p_limited=predictions.p_limited[index],
                model=predictions.model_ids[index],
                lat=round(lat, 6),
                lng=round(lng, 6),
                corners=get_cell_corners(cell),
                arrivals=arrival_count,
                reports=round(report_weight),
                extra_s=round(total_extra_s / arrival_count, 1) if arrival_count else None,
                walk_m=round(total_walk_m / arrival_count, 1) if arrival_count else None,
            )
            fields[value.cell] = _encode_json(value)
        return fields
