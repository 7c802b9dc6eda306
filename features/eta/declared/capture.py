"""`DeclaredFeatureCapture`: adds the extra fields and the views' values to the snapshots in a request queue."""

from collections.abc import Mapping
from math import nan
from typing import TYPE_CHECKING

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, ColumnLayout, grow_array
from curbcast.features.eta.declared.category_texts import CategoryTexts
from curbcast.features.eta.declared.selection import DeclaredFeatures, select_declared_features
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.fleet.rows import Order
from curbcast.features.views.categories import encode_category
from curbcast.schemas.definitions.model import AggregationDefinition
from curbcast.schemas.events import RideEvent

if TYPE_CHECKING:
    from curbcast.features.eta.declared.view_columns import ViewColumns

# Keeps the names of the declared columns apart from those of a snapshot's other columns.
_COLUMN_PREFIX = "declared:"


class DeclaredFeatureCapture:
    """A `SnapshotExtension` with a column for each of `declared.captured_names`. A category is stored as its code."""

    def __init__(
        self,
        context: ProcessingContext,
        queue: EtaRequestQueue,
        declared: DeclaredFeatures,
        aggregation_columns: ViewColumns | None,
        ping_columns: ViewColumns | None,
    ) -> None:
        """The columns are those of `declared.aggregations` and `declared.ping_aggregations`, or None without any."""
        self._layout = ColumnLayout((*queue.layout.names, *(_COLUMN_PREFIX + name for name in declared.captured_names)))
        self._texts = context.get_operator(CategoryTexts)
        self._field_count = len(declared.field_names)
        # By field name: its column, and the type of a valid value.
        self._field_specs = {
            field.name: (declared.field_names.index(field.name), str if field.kind == "category" else float)
            for field in declared.entity_fields
        }
        self._fields_by_entity = np.empty((0, self._field_count))
        self._ping_field_columns = np.array([declared.field_names.index(field.name) for field in declared.ping_fields])
        self._queue = queue
        self._aggregation_columns = aggregation_columns
        self._ping_view_columns = ping_columns
        # Of two queues that share columns, the first registers the entities.
        self._registered_columns = [
            columns for columns in (aggregation_columns, ping_columns) if columns and columns.first_queue is queue
        ]

    def register_entity(self, entity: int, source: Order | RideEvent) -> None:
        """Store the extra fields and the view keys of `source`, for the requests that refer to `entity`."""
        for columns in self._registered_columns:
            columns.register_entity(entity, source)
        if not self._field_count:
            return
        row = [nan] * self._field_count
        for name, value in source.extras:
            column, value_type = self._field_specs.get(name, (0, None))
            # A stored order may have a field that has since been removed, or has changed its type.
            if type(value) is value_type:
                row[column] = self._encode_text(value) if isinstance(value, str) else value
        if entity >= len(self._fields_by_entity):
            self._fields_by_entity = grow_array(self._fields_by_entity, entity + 1)
        self._fields_by_entity[entity] = row

    def extend_requests(self, requests: EtaRequests) -> None:
        """Append the declared columns to `requests`, which are all those of the queue."""
        parts: list[Array] = [requests.values]
        if self._field_count:
            fields = self._fields_by_entity.take(requests.rows["entity"], 0)
            if self._ping_view_columns:
                own_values = fields[:, self._ping_field_columns]
                ping_values = self._ping_view_columns.take_values(self._queue)
                fields[:, self._ping_field_columns] = np.where(np.isnan(own_values), ping_values, own_values)
            parts.append(fields)
        if self._aggregation_columns:
            parts.append(self._aggregation_columns.take_values(self._queue))
        requests.values = np.concatenate(parts, 1)
        requests.layout = self._layout

    def _encode_text(self, text: str) -> float:
        code = encode_category(text)
        self._texts.add_text(code, text)
        return code


def attach_captures(context: ProcessingContext, queues: Mapping[str, EtaRequestQueue]) -> list[ViewColumns]:
    """Make each of `queues`, by task name, capture its task's declared features. They must share their entities.

    Returns the columns of the views. After queueing requests, and before the next event, call their `read_requests`.
    """
    selections = {
        queue: select_declared_features(name, context.settings, context.definitions)
        for name, queue in queues.items()
        if name in context.task_names
    }
    aggregation_columns = _create_view_columns(
        context, {queue: item.aggregations for queue, item in selections.items()}
    )
    ping_field_columns = _create_view_columns(
        context, {queue: item.ping_aggregations for queue, item in selections.items()}, True
    )
    for queue, declared in selections.items():
        if declared.captured_names:
            queue.set_extension(
                DeclaredFeatureCapture(
                    context, queue, declared, aggregation_columns.get(queue), ping_field_columns.get(queue)
                )
            )
    return list(dict.fromkeys([*aggregation_columns.values(), *ping_field_columns.values()]))


def _create_view_columns(
    context: ProcessingContext,
    aggregations_by_queue: Mapping[EtaRequestQueue, tuple[AggregationDefinition, ...]],
    includes_triggering_ping: bool = False,
) -> dict[EtaRequestQueue, ViewColumns]:
    """Return the columns of each queue that has aggregations. Queues with the same ones share an object."""
    columns_by_queue: dict[EtaRequestQueue, ViewColumns] = {}
    for aggregations in dict.fromkeys(filter(None, aggregations_by_queue.values())):
        # A deployment without views does not compile their kernels.
        from curbcast.features.eta.declared.view_columns import ViewColumns

        queues = [queue for queue, other in aggregations_by_queue.items() if other == aggregations]
        columns_by_queue |= dict.fromkeys(queues, ViewColumns(context, queues, aggregations, includes_triggering_ping))
    return columns_by_queue
