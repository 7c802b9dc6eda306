"""Collects the points of a training history, which become the trained model's area."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from curbcast.features.eta.requests import NOT_ENDED, EtaEvents
from curbcast.features.operator import PredictionRequest, ScoringEvent
from curbcast.models.eta.label_join import OfflineLabelJoin
from curbcast.models.eta.task import EtaTask
from curbcast.models.evaluation.label_join import InMemoryStore, LabelJoin
from curbcast.models.runtime.training_area import AreaBuilder, Point
from curbcast.models.task import PredictionTask, RowwiseTask

# Bounds the memory of requests that never get a label.
_MAX_PENDING_REQUESTS = 200_000


def create_area_sampler(task: PredictionTask) -> EtaAreaSampler | RowwiseAreaSampler:
    """Return the sampler for `task`. A request counts only once it has a label, since no model is trained on others."""
    if isinstance(task, EtaTask):
        return EtaAreaSampler(task)
    assert isinstance(task, RowwiseTask)
    return RowwiseAreaSampler(task)


class EtaAreaSampler:
    """Collects the points of the last request for each labelled order or trip of `task`."""

    def __init__(self, task: EtaTask) -> None:
        self._task = task
        self._label_join = OfflineLabelJoin()
        self._points_by_entity: dict[int, list[Point]] = {}
        self._builder = AreaBuilder()
        self.build_area = self._builder.build_area

    def observe_events(self, events: Iterable[EtaEvents]) -> None:
        points_by_entity = self._points_by_entity
        for batch in events:
            request_entities, label_entities = self._label_join.join_events(batch)
            last_rows = dict(zip(request_entities.tolist(), range(len(request_entities)), strict=True))
            points = self._task.select_points(batch.requests)[list(last_rows.values())]
            points_by_entity.update(zip(last_rows, points.tolist(), strict=True))
            for entity, ended_at_ms in zip(label_entities.tolist(), batch.labels["ended_at_ms"].tolist(), strict=True):
                entity_points = points_by_entity.pop(entity, ())
                if ended_at_ms != NOT_ENDED:
                    self._builder.add_points(entity_points)
        entities_by_key = self._label_join.entities_by_key
        for key in list(islice(entities_by_key, max(len(entities_by_key) - _MAX_PENDING_REQUESTS, 0))):
            del points_by_entity[entities_by_key.pop(key)]


class RowwiseAreaSampler:
    """Collects the points of the labels of `task`, and of the requests that they match."""

    def __init__(self, task: RowwiseTask) -> None:
        self._task = task
        self._label_join = LabelJoin[str, Sequence[Point]](InMemoryStore(_MAX_PENDING_REQUESTS))
        self._builder = AreaBuilder()
        self.build_area = self._builder.build_area

    def observe_events(self, events: Iterable[ScoringEvent[Any, Any]]) -> None:
        for event in events:
            if isinstance(event, PredictionRequest):
                self._label_join.add_request(event, self._get_points)
                continue
            request_points = self._label_join.match_label(event) or ()
            if event.value is not None:
                self._builder.add_points((*request_points, *self._task.get_label_points(event.value)))

    def _get_points(self, request: PredictionRequest[Any], _previous: Sequence[Point] | None) -> Sequence[Point]:
        return self._task.get_request_points(request.features)
