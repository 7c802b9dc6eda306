"""Lists the features of each model, with their sources."""

from dataclasses import dataclass
from typing import Literal

from curbcast.features.eta.declared.selection import select_declared_features
from curbcast.models.registry import get_task_spec
from curbcast.models.task import get_enabled_task_names, get_task_class
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.definitions.derived import load_derived_features
from curbcast.schemas.definitions.model import FeatureDefinitions
from curbcast.schemas.settings import Settings

type FeatureSource = Literal["built-in", "field", "view", "derived"]


@dataclass(frozen=True)
class FeatureEntry:
    """`definition` is the module of a built-in feature, or describes a declared one."""

    name: str
    source: FeatureSource
    definition: str


@dataclass(frozen=True)
class FeatureListing:
    """`models` has each model's features in column order. No listed model takes the declared features in `unused`."""

    models: dict[str, list[FeatureEntry]]
    unused: list[str]


def build_feature_listing(settings: Settings) -> FeatureListing:
    """Return the features of the models in `settings.predict`. Raise `CurbcastError` for an invalid declaration."""
    definitions = load_feature_definitions(settings)
    declared_names = [
        *(field.name for field in definitions.fields),
        *(aggregation.feature_name for view in definitions.views for aggregation in view.aggregations),
        *(feature.name for feature in load_derived_features(settings)),
    ]
    models = {name: _list_model_features(name, settings, definitions) for name in get_enabled_task_names(settings)}
    used_names = {entry.name for entries in models.values() for entry in entries if entry.source != "built-in"}
    return FeatureListing(models, [name for name in dict.fromkeys(declared_names) if name not in used_names])


def _list_model_features(model_name: str, settings: Settings, definitions: FeatureDefinitions) -> list[FeatureEntry]:
    task_class = get_task_class(model_name)
    declared = select_declared_features(model_name, settings, definitions)
    declared.validate_names(model_name, task_class.feature_names)
    # A task without a `FeatureSet` defines its features in its own package.
    feature_set = getattr(task_class, "feature_set", None)
    package = get_task_spec(model_name).package
    entries = [
        FeatureEntry(name, "built-in", feature_set.module_names[name] if feature_set else package)
        for name in task_class.feature_names
    ]
    for name in declared.names:
        source: FeatureSource = "derived"
        if name in declared.field_names:
            source = "field"
        elif name in declared.captured_names:
            source = "view"
        entries.append(FeatureEntry(name, source, declared.signatures[name].description))
    return entries
