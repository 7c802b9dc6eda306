"""Accumulators: the state behind aggregations. Aggregations that need the same state share one."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

from curbcast.features.views.categories import encode_category
from curbcast.schemas.definitions.model import (
    AggregationDefinition,
    EventSelection,
    FeatureDefinitions,
    FieldKind,
    ViewDefinition,
)
from curbcast.schemas.settings import DAY, HOUR

COURIER_FIELD = "courier_id"
PINGS_SOURCE = "pings"


class AccumulatorKind(IntEnum):
    """What a cell holds. The values are part of stored ids."""

    # The number of events in a step.
    COUNT = 0
    # Also their sum, squared deviations, minimum, maximum and last value.
    SUMMARY = 1
    # Their number and last value.
    LAST_CATEGORY = 2
    # The number of a step's values in one bin.
    HISTOGRAM = 3
    # The latest step of one value.
    DISTINCT = 4


@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """The cells of one `selection` of events, for every key."""

    selection: EventSelection
    kind: AccumulatorKind
    field: str | None
    field_kind: FieldKind | None
    window_ms: int
    step_ms: int
    q: float | None
    # True for the owned shards' part of a view on pings that every worker reads.
    is_partial: bool = False

    @cached_property
    def id(self) -> int:
        """Identifies the stored cells. It changes with anything that changes them."""
        parts = (self.kind.value, self.field, self.field_kind, self.window_ms, self.step_ms, self.q, self.is_partial)
        return int(encode_category(f"{self.selection.fingerprint}{parts}"))

    @property
    def is_on_pings(self) -> bool:
        return self.selection.source == PINGS_SOURCE

    @property
    def is_keyed(self) -> bool:
        """Whether the cells are keyed state, and not broadcast state."""
        return self.is_partial or (self.is_on_pings and self.selection.key == COURIER_FIELD)

    @property
    def is_relayed(self) -> bool:
        """Whether the cells are copies of every shard's partial accumulator."""
        return self.is_on_pings and not self.is_keyed

    @property
    def has_courier_ids(self) -> bool:
        return self.selection.key == COURIER_FIELD or (
            self.field == COURIER_FIELD and self.kind != AccumulatorKind.COUNT
        )

    @property
    def retention_ms(self) -> int:
        """Cells outlive the window, so that a late request still finds all of its own window."""
        return self.window_ms + min(self.window_ms, HOUR)

    def build_partial(self) -> Accumulator:
        """Return the partial accumulator of this relayed one."""
        return replace(self, is_partial=True)


def build_accumulator(aggregation: AggregationDefinition) -> Accumulator:
    """Return the accumulator from which `aggregation` is read."""
    if aggregation.function == "quantile":
        kind = AccumulatorKind.HISTOGRAM
    elif aggregation.function == "distinct_count":
        kind = AccumulatorKind.DISTINCT
    elif aggregation.field_kind == "number":
        kind = AccumulatorKind.SUMMARY
    else:
        kind = AccumulatorKind.LAST_CATEGORY if aggregation.function == "last" else AccumulatorKind.COUNT
    return Accumulator(
        selection=aggregation.selection,
        kind=kind,
        field=aggregation.field,
        field_kind=aggregation.field_kind,
        window_ms=aggregation.window_ms,
        step_ms=aggregation.step_ms,
        q=aggregation.q,
    )


def is_keyed_view(view: ViewDefinition) -> bool:
    """Return whether only a courier's owner has the values of `view` for that courier."""
    return build_accumulator(view.aggregations[0]).is_keyed


def build_ping_field_aggregations(definitions: FeatureDefinitions) -> dict[str, AggregationDefinition]:
    """Return, for each extra field of pings, an aggregation of the courier's last value today or yesterday (UTC)."""
    return {
        field.name: AggregationDefinition(
            view_name=PINGS_SOURCE,
            name=field.name,
            selection=EventSelection(source=PINGS_SOURCE, event=None, key=COURIER_FIELD),
            function="last",
            field=field.name,
            field_kind=field.kind,
            window_ms=DAY,
            step_ms=DAY,
            models=field.models,
        )
        for field in definitions.get_fields(PINGS_SOURCE)
    }


def list_aggregations(definitions: FeatureDefinitions) -> tuple[AggregationDefinition, ...]:
    """Return the aggregations of every view in `definitions`, then those of `build_ping_field_aggregations`."""
    declared = (aggregation for view in definitions.views for aggregation in view.aggregations)
    return (*declared, *build_ping_field_aggregations(definitions).values())


def list_accumulators(definitions: FeatureDefinitions) -> list[Accumulator]:
    """Return every accumulator that `definitions` needs, once. Those of one source and event type are adjacent."""
    accumulators = list(map(build_accumulator, list_aggregations(definitions)))
    accumulators += [accumulator.build_partial() for accumulator in accumulators if accumulator.is_relayed]
    unique_accumulators = {accumulator.id: accumulator for accumulator in accumulators}.values()
    return sorted(unique_accumulators, key=lambda item: (item.selection.source, item.selection.event or "", item.id))
