"""The validated definitions of a `features` file.

A fingerprint identifies what a definition computes. It is the same in every process and release, and does not depend
on `models`, on the order of entries, or on how a duration is written.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.skip_rules import SkipCondition, SkipRule

type FieldKind = Literal["number", "category"]
type AggregateFunction = Literal["count", "sum", "mean", "min", "max", "std", "last", "quantile", "distinct_count"]

# The tables that can have extra fields and views.
EXTENSIBLE_TABLES = ("orders", "trips", "pings")
# The fields that a view derives: the zone of the event's point, and the time since the assignment or the request.
ZONE_FIELD = "zone"
DURATION_FIELD = "duration_s"

_FINGERPRINT_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class FieldDefinition:
    """An extra field of `table`, which is one of `EXTENSIBLE_TABLES` or a declared source."""

    table: str
    name: str
    kind: FieldKind
    # The models that take the field as a feature, or None for all that can.
    models: tuple[str, ...] | None = None

    @cached_property
    def fingerprint(self) -> str:
        return _compute_fingerprint(self.table, self.name, self.kind)


@dataclass(frozen=True, kw_only=True)
class SourceDefinition:
    """A further input stream. Its events have `ts`, an optional `id`, and `fields`, which are sorted by name."""

    name: str
    fields: tuple[FieldDefinition, ...]

    @cached_property
    def fingerprint(self) -> str:
        return _compute_fingerprint(self.name, [definition.fingerprint for definition in self.fields])


@dataclass(frozen=True, kw_only=True)
class EventSelection:
    """Which events a view aggregates, and by which key."""

    # One of `EXTENSIBLE_TABLES`, or a declared source.
    source: str
    # The event type for orders and trips. Otherwise None.
    event: str | None
    # A categorical field, `ZONE_FIELD`, or None for the whole city.
    key: str | None
    # Each path of a condition has one step, which is a field's name.
    skip_rules: tuple[SkipRule, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        rules = sorted(sorted(map(_hash_condition, rule.conditions)) for rule in self.skip_rules)
        return _compute_fingerprint(self.source, self.event, self.key, rules)


@dataclass(frozen=True, kw_only=True)
class AggregationDefinition:
    """One windowed feature. At time `t` it covers the events with `ts >= (t - window_ms) // step_ms * step_ms`."""

    view_name: str
    name: str
    selection: EventSelection
    function: AggregateFunction
    # Both are None only for a `count` of events. A `count` with a field counts the events that have a value in it.
    field: str | None
    field_kind: FieldKind | None
    window_ms: int
    step_ms: int
    # Only for `quantile`.
    q: float | None = None
    # The aggregation's own `models`, else its view's, else None for every ETA model that has the view's key.
    models: tuple[str, ...] | None = None

    @property
    def feature_name(self) -> str:
        return f"{self.view_name}.{self.name}"

    @property
    def kind(self) -> FieldKind:
        """The kind of the result, which is a category only for the `last` of a categorical field."""
        return "category" if self.function == "last" and self.field_kind == "category" else "number"

    @cached_property
    def fingerprint(self) -> str:
        """Independent of the names of the aggregation and its view."""
        return _compute_fingerprint(
            self.selection.fingerprint, self.function, self.field, self.field_kind, self.window_ms, self.step_ms, self.q
        )


@dataclass(frozen=True, kw_only=True)
class ViewDefinition:
    """The `aggregations` that share one `selection` of events."""

    name: str
    selection: EventSelection
    aggregations: tuple[AggregationDefinition, ...]
    # The kind of every field that the selected events have: built-in, extra or derived. An id is a category.
    field_kinds: dict[str, FieldKind] = field(compare=False)

    @cached_property
    def fingerprint(self) -> str:
        return _compute_fingerprint(sorted((item.name, item.fingerprint) for item in self.aggregations))


@dataclass(frozen=True, kw_only=True)
class FeatureDefinitions:
    """A whole file. The default value declares nothing."""

    # The extra fields of `EXTENSIBLE_TABLES`, sorted by name.
    fields: tuple[FieldDefinition, ...] = ()
    sources: tuple[SourceDefinition, ...] = ()
    views: tuple[ViewDefinition, ...] = ()

    @property
    def source_names(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources)

    @cached_property
    def ping_layout(self) -> tuple[tuple[str, bool], ...]:
        """The `extra_layout` of `PingColumns`."""
        return tuple((definition.name, definition.kind == "category") for definition in self.get_fields("pings"))

    def validate_source_names(self, names: Iterable[str]) -> None:
        """Raise `CurbcastError` unless each of `names` is a declared source."""
        for name in names:
            if name not in self.source_names:
                declared_names = ", ".join(self.source_names) or "there are none"
                raise CurbcastError(f"{name!r} is not a source that the `features` file declares: {declared_names}")

    def get_fields(self, table: str) -> tuple[FieldDefinition, ...]:
        """Return the declared fields of the built-in table or declared source `table`, sorted by name."""
        source_fields = (definition for source in self.sources for definition in source.fields)
        return tuple(definition for definition in (*self.fields, *source_fields) if definition.table == table)


@dataclass(frozen=True, kw_only=True)
class FeatureSignature:
    """What a model records about a declared feature. Only `fingerprint` is compared."""

    fingerprint: str
    description: str


def _hash_condition(condition: SkipCondition) -> str:
    token_sets = [None if tokens is None else sorted(tokens) for tokens in (condition.is_in, condition.not_in)]
    return _compute_fingerprint(condition.paths, token_sets, condition.below, condition.above, condition.missing)


def _compute_fingerprint(*parts: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=_FINGERPRINT_BYTES).hexdigest()
