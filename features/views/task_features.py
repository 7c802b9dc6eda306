"""Decides which aggregations each ETA model gets."""

from curbcast.schemas.catalog import EVENT_FIELDS
from curbcast.schemas.definitions.model import ZONE_FIELD, AggregationDefinition, FeatureDefinitions


def select_aggregations(definitions: FeatureDefinitions, task_name: str) -> tuple[AggregationDefinition, ...]:
    """Return the aggregations of `definitions` whose `models` allow `task_name`, and whose key its requests have."""
    table = "trips" if task_name == "trip-eta" else "orders"
    keys = {None, ZONE_FIELD, *EVENT_FIELDS[table]}
    keys.update(field.name for field in definitions.get_fields(table) if field.kind == "category")
    return tuple(
        aggregation
        for view in definitions.views
        for aggregation in view.aggregations
        if view.selection.key in keys and (aggregation.models is None or task_name in aggregation.models)
    )
