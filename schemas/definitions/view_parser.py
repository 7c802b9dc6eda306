"""Parses and validates one entry of the `views` of a `features` file."""

from typing import cast, get_args

from curbcast.schemas.catalog import EVENT_FIELDS, LIFECYCLE_STAGES
from curbcast.schemas.definitions.config import (
    DEFAULT_STEPS_PER_WINDOW,
    MAX_STEPS_PER_WINDOW,
    MAX_WINDOW_MS,
    AggregationConfig,
    DefinitionError,
    ViewConfig,
    convert_entry,
    parse_model_names,
    validate_choice,
    validate_name,
)
from curbcast.schemas.definitions.model import (
    DURATION_FIELD,
    EXTENSIBLE_TABLES,
    ZONE_FIELD,
    AggregateFunction,
    AggregationDefinition,
    EventSelection,
    FeatureDefinitions,
    FieldKind,
    ViewDefinition,
)
from curbcast.schemas.settings import DAY, parse_duration_ms
from curbcast.schemas.skip_rules import ConditionConfig, SkipRule, compile_skip_rule

_FUNCTIONS_OF_CATEGORIES = ("count", "last", "distinct_count")
# The built-in fields that views do not receive, because an order's row does not keep them.
_UNSTORED_FIELDS = ("type", "courier_lat", "courier_lng")


def parse_view(name: str, entry: object, inputs: FeatureDefinitions) -> ViewDefinition:
    """Return the view `name` from its TOML `entry`. `inputs` has the fields and sources. Raises `DefinitionError`."""
    key = f"views.{name}"
    validate_name(key, name)
    config = convert_entry(key, entry, ViewConfig)
    validate_choice(f"{key}.source", config.source, (*EXTENSIBLE_TABLES, *inputs.source_names))
    event = _parse_event(f"{key}.event", config)
    field_kinds = _list_field_kinds(config.source, event, inputs)
    if config.key is not None:
        if field_kinds.get(config.key) == "number":
            raise DefinitionError(f"{key}.key", f"must be an id or a category, but `{config.key}` is a number")
        validate_choice(f"{key}.key", config.key, tuple(name for name, kind in field_kinds.items() if kind != "number"))
    skip_rules = [_parse_skip_rule(f"{key}.skip[{index}]", item, field_kinds) for index, item in enumerate(config.skip)]
    selection = EventSelection(source=config.source, event=event, key=config.key, skip_rules=tuple(skip_rules))
    view_models = parse_model_names(key, config.models)
    aggregations: dict[str, AggregationDefinition] = {}
    for index, aggregation_entry in enumerate(config.aggregations):
        item_key = f"{key}.aggregations[{index}]"
        item = convert_entry(item_key, aggregation_entry, AggregationConfig)
        validate_name(f"{item_key}.name", item.name)
        if item.name in aggregations:
            raise DefinitionError(f"{item_key}.name", f"the view already has an aggregation named {item.name!r}")
        _validate_function(item_key, item, field_kinds)
        window_ms, step_ms = _parse_window(item_key, item)
        aggregations[item.name] = AggregationDefinition(
            view_name=name,
            name=item.name,
            selection=selection,
            function=cast("AggregateFunction", item.function),
            field=item.field,
            field_kind=None if item.field is None else field_kinds[item.field],
            window_ms=window_ms,
            step_ms=step_ms,
            q=item.q,
            models=view_models if item.models is None else parse_model_names(item_key, item.models),
        )
    return ViewDefinition(
        name=name, selection=selection, aggregations=tuple(aggregations.values()), field_kinds=field_kinds
    )


def _parse_event(key: str, config: ViewConfig) -> str | None:
    """The default is the assignment or the request."""
    stages = LIFECYCLE_STAGES.get(config.source)
    if config.event is None:
        return stages[0] if stages else None
    if not stages:
        raise DefinitionError(key, f"applies only to orders and trips, not to {config.source}")
    validate_choice(key, config.event, stages)
    return config.event


def _list_field_kinds(source: str, event: str | None, inputs: FeatureDefinitions) -> dict[str, FieldKind]:
    kinds: dict[str, FieldKind] = {"ts": "number"}
    for name, field in EVENT_FIELDS.get(source, {}).items():
        if name not in _UNSTORED_FIELDS:
            kinds[name] = "category" if field.kind == "id" else "number"
    kinds |= {field.name: field.kind for field in inputs.get_fields(source)}
    if source in EXTENSIBLE_TABLES or kinds.get("lat") == kinds.get("lng") == "number":
        kinds.setdefault(ZONE_FIELD, "category")
    if event is not None and event != LIFECYCLE_STAGES[source][0]:
        kinds[DURATION_FIELD] = "number"
    return kinds


def _parse_skip_rule(key: str, config: ConditionConfig, field_kinds: dict[str, FieldKind]) -> SkipRule:
    try:
        rule = compile_skip_rule(config)
    except ValueError as error:
        raise DefinitionError(key, str(error)) from None
    for condition in rule.conditions:
        for path in condition.paths:
            validate_choice(f"{key}.field", ".".join(path), tuple(field_kinds))
    return rule


def _validate_function(key: str, config: AggregationConfig, field_kinds: dict[str, FieldKind]) -> None:
    validate_choice(f"{key}.function", config.function, get_args(AggregateFunction.__value__))
    if (config.q is None) == (config.function == "quantile"):
        raise DefinitionError(f"{key}.q", "`quantile` requires `q`, from 0 to 1, and no other function takes it")
    if config.field is None:
        if config.function != "count":
            raise DefinitionError(f"{key}.field", f"is required for `{config.function}`")
        return
    if config.field == DURATION_FIELD and DURATION_FIELD not in field_kinds:
        raise DefinitionError(f"{key}.field", f"only an outcome `event` of orders or trips has `{DURATION_FIELD}`")
    validate_choice(f"{key}.field", config.field, tuple(field_kinds))
    if field_kinds[config.field] == "category" and config.function not in _FUNCTIONS_OF_CATEGORIES:
        raise DefinitionError(f"{key}.field", f"`{config.function}` needs a number, but `{config.field}` is a category")


def _parse_window(key: str, config: AggregationConfig) -> tuple[int, int]:
    """Return the window and the step, in milliseconds."""
    window_ms = _parse_duration(f"{key}.window", config.window)
    if not 0 < window_ms <= MAX_WINDOW_MS:
        raise DefinitionError(f"{key}.window", f"must be from 1s to {MAX_WINDOW_MS // DAY}d, not {config.window}")
    if config.step is None:
        return window_ms, window_ms // DEFAULT_STEPS_PER_WINDOW
    step_ms = _parse_duration(f"{key}.step", config.step)
    if not step_ms <= window_ms <= step_ms * MAX_STEPS_PER_WINDOW:
        rule = f"must be from 1/{MAX_STEPS_PER_WINDOW} of `window` to all of it ({config.window}), not {config.step}"
        raise DefinitionError(f"{key}.step", rule)
    return window_ms, step_ms


def _parse_duration(key: str, text: str) -> int:
    try:
        return parse_duration_ms(text)
    except ValueError as error:
        raise DefinitionError(key, str(error)) from None
