"""`DeclaredFeatures`: which extra fields, views and derived functions one model takes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from curbcast.features.views.accumulators import build_ping_field_aggregations
from curbcast.features.views.task_features import select_aggregations
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.definitions.config import ETA_MODEL_NAMES
from curbcast.schemas.definitions.derived import DerivedFeatureDefinition, load_derived_features
from curbcast.schemas.definitions.model import (
    AggregationDefinition,
    FeatureDefinitions,
    FeatureSignature,
    FieldDefinition,
)
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import SECOND, Settings

_TRIP_MODEL_NAME = "trip-eta"


@dataclass(frozen=True, kw_only=True)
class DeclaredFeatures:
    """The declared features of one model. The default value has none."""

    # The extra fields of the order or the trip, and those of the courier's pings. A name may be in both.
    entity_fields: tuple[FieldDefinition, ...] = ()
    ping_fields: tuple[FieldDefinition, ...] = ()
    # The aggregation that holds the courier's latest value of each of `ping_fields`.
    ping_aggregations: tuple[AggregationDefinition, ...] = ()
    aggregations: tuple[AggregationDefinition, ...] = ()
    derived_features: tuple[DerivedFeatureDefinition, ...] = field(default=(), compare=False)

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(sorted({definition.name for definition in (*self.entity_fields, *self.ping_fields)}))

    @cached_property
    def captured_names(self) -> tuple[str, ...]:
        """The features that are stored in a request's snapshot."""
        return (*self.field_names, *(aggregation.feature_name for aggregation in self.aggregations))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """All features, in the order of their columns."""
        return (*self.captured_names, *(feature.name for feature in self.derived_features))

    @cached_property
    def category_names(self) -> tuple[str, ...]:
        """The categorical ones of `names`."""
        kinds = {definition.name: definition.kind for definition in (*self.entity_fields, *self.ping_fields)}
        kinds |= {aggregation.feature_name: aggregation.kind for aggregation in self.aggregations}
        return tuple(name for name in self.captured_names if kinds[name] == "category")

    @cached_property
    def signatures(self) -> dict[str, FeatureSignature]:
        """The signature of each of `names`."""
        signatures = {}
        for name in self.field_names:
            fields = [definition for definition in (*self.entity_fields, *self.ping_fields) if definition.name == name]
            signatures[name] = FeatureSignature(
                fingerprint="+".join(definition.fingerprint for definition in fields),
                description=f"a {fields[0].kind} field of {' and '.join(definition.table for definition in fields)}",
            )
        for aggregation in self.aggregations:
            signatures[aggregation.feature_name] = FeatureSignature(
                fingerprint=aggregation.fingerprint, description=_describe_aggregation(aggregation)
            )
        for feature in self.derived_features:
            signatures[feature.name] = FeatureSignature(
                fingerprint=feature.fingerprint, description=f"a derived function with the hash {feature.fingerprint}"
            )
        return signatures

    def validate_names(self, model_name: str, built_in_names: Collection[str]) -> None:
        """Raise `CurbcastError` if a name is repeated, or is among the `built_in_names` of the model `model_name`."""
        for name in self.names:
            if name in built_in_names:
                raise CurbcastError(
                    f"the declared feature `{name}` has the name of a built-in feature of {model_name}: "
                    "rename it, or exclude that model with `models`"
                )
        for feature in self.derived_features:
            if feature.name in self.field_names:
                raise CurbcastError(f"the derived feature `{feature.name}` has the name of an extra field: rename it")


def select_declared_features(
    model_name: str, settings: Settings, definitions: FeatureDefinitions | None = None
) -> DeclaredFeatures:
    """Return the features that `settings` declare for `model_name`. `definitions` default to those of `settings`."""
    if model_name not in ETA_MODEL_NAMES:
        return DeclaredFeatures()
    definitions = definitions or load_feature_definitions(settings)

    def is_selected(definition: FieldDefinition | DerivedFeatureDefinition) -> bool:
        return definition.models is None or model_name in definition.models

    is_trip_model = model_name == _TRIP_MODEL_NAME
    ping_fields = () if is_trip_model else tuple(filter(is_selected, definitions.get_fields("pings")))
    aggregations_by_field = build_ping_field_aggregations(definitions)
    return DeclaredFeatures(
        entity_fields=tuple(filter(is_selected, definitions.get_fields("trips" if is_trip_model else "orders"))),
        ping_fields=ping_fields,
        ping_aggregations=tuple(aggregations_by_field[definition.name] for definition in ping_fields),
        aggregations=select_aggregations(definitions, model_name),
        derived_features=tuple(filter(is_selected, load_derived_features(settings))),
    )


def _describe_aggregation(aggregation: AggregationDefinition) -> str:
    selection = aggregation.selection
    arguments = ", ".join(str(argument) for argument in (aggregation.field, aggregation.q) if argument is not None)
    events = " ".join(filter(None, (selection.event, selection.source)))
    return (
        f"{aggregation.function}({arguments}) of {events} by {selection.key or 'city'} "
        f"over {aggregation.window_ms / SECOND:.10g} s in steps of {aggregation.step_ms / SECOND:.10g} s"
        + (f" with `skip` conditions (hash {selection.fingerprint})" if selection.skip_rules else "")
    )
