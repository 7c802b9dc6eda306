"""Converts the body or the parameters of an HTTP request to a query, by the rules of the input topics."""

from collections.abc import Mapping
from typing import Any

import msgspec

from curbcast.features.views.categories import CITY_KEY
from curbcast.schemas.catalog import TABLE_TOPICS
from curbcast.schemas.decoding import TopicDecoder
from curbcast.schemas.decoding.limits import find_limit_violation
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.mapping import build_native_mappings
from curbcast.schemas.queries import (
    MAX_CANDIDATES,
    ExplanationQuery,
    FeatureQuery,
    OrderQuoteQuery,
    TripQuoteQuery,
    build_invalid_query_error,
)
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.source.wall_clock import get_wall_clock_ms

DEFAULT_EXPLAINED_TASK = "pickup-eta"
# By table: the fields of an event that a quote does not take, with their placeholder values.
PLACEHOLDER_FIELDS = {
    "orders": {"type": "assigned", "order_id": "quote", "courier_id": "quote"},
    "trips": {"type": "requested", "request_id": "quote"},
}

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class RequestParser:
    """Each method raises `QueryError` for an invalid request. An unknown field is invalid, since it may be a typo."""

    def __init__(self, settings: Settings) -> None:
        self._mappings = build_native_mappings(settings)
        self._decoders = {
            table: TopicDecoder(self._mappings[table], TABLE_TOPICS[table]) for table in PLACEHOLDER_FIELDS
        }
        self._field_names = {
            table: {rule.field.name for rule in self._mappings[table].get_rules(False)}.difference(placeholders)
            for table, placeholders in PLACEHOLDER_FIELDS.items()
        }
        self._max_future = settings.max_future
        self._max_future_ms = parse_duration_ms(settings.max_future)

    def parse_order_quote(self, body: bytes) -> OrderQuoteQuery:
        fields = _parse_body(body)
        courier_ids = fields.pop("courier_ids", None)
        nearest = fields.pop("nearest", None)
        if (courier_ids is None) == (nearest is None):
            raise build_invalid_query_error("give either `courier_ids` or `nearest`")
        if courier_ids is not None:
            courier_ids = self._parse_courier_ids(courier_ids)
        elif type(nearest) is not int or not 1 <= nearest <= MAX_CANDIDATES:
            raise build_invalid_query_error(f"`nearest` must be an integer from 1 to {MAX_CANDIDATES}")
        assignment = self._parse_event("orders", fields)
        if assignment.courier_lat is not None and len(courier_ids or ()) != 1:
            raise build_invalid_query_error("`courier_lat` and `courier_lng` need exactly one id in `courier_ids`")
        return OrderQuoteQuery(assignment, courier_ids, nearest)

    def parse_trip_quote(self, body: bytes) -> TripQuoteQuery:
        return TripQuoteQuery(self._parse_event("trips", _parse_body(body)))

    def parse_explanation(self, parameters: Mapping[str, str]) -> ExplanationQuery:
        _check_names(parameters, {"order_id", "model", "ts"})
        return ExplanationQuery(
            self._parse_id("order_id", parameters.get("order_id")),
            self._parse_id("model", parameters.get("model", DEFAULT_EXPLAINED_TASK)),
            self._parse_time(parameters.get("ts")),
        )

    def parse_features(self, parameters: Mapping[str, str]) -> FeatureQuery:
        _check_names(parameters, {"view", "key", "ts"})
        return FeatureQuery(
            self._parse_id("view", parameters.get("view")),
            self._parse_id("key", parameters.get("key", CITY_KEY)),
            self._parse_time(parameters.get("ts")),
        )

    def _parse_event(self, table: str, fields: dict[str, Any]) -> Any:
        _check_names(fields, self._field_names[table])
        fields["ts"] = self._parse_time(fields.get("ts"))
        record = msgspec.json.encode(fields | PLACEHOLDER_FIELDS[table])
        result = self._decoders[table].decode_values([record], lambda _: None)
        for _, reason in result.errors:
            raise build_invalid_query_error(reason)
        return result.events[0]

    def _parse_courier_ids(self, values: object) -> list[str]:
        if not isinstance(values, list) or not 1 <= len(values) <= MAX_CANDIDATES:
            raise build_invalid_query_error(f"`courier_ids` must be a list of 1 to {MAX_CANDIDATES} ids")
        return list(dict.fromkeys(self._parse_id("courier_ids", value) for value in values))

    def _parse_id(self, name: str, value: object) -> str:
        parsed_id: str = self._convert_value(name, "order_id", value)
        return parsed_id

    def _parse_time(self, value: object) -> int:
        now_ms = get_wall_clock_ms()
        ts: int = now_ms if value is None else self._convert_value("ts", "ts", value)
        if ts > now_ms + self._max_future_ms:
            raise build_invalid_query_error(f"`ts` is more than `max_future` ({self._max_future}) ahead of the clock")
        return ts

    def _convert_value(self, name: str, order_field_name: str, value: object) -> Any:
        """Convert the `value` of `name` as the field `order_field_name` of an order event is converted."""
        rule = self._mappings["orders"].rules[order_field_name]
        try:
            return rule.field.convert_value(value, rule.options)
        except BadRecord as error:
            raise build_invalid_query_error(f"`{name}` {error}") from None


def _parse_body(body: bytes) -> dict[str, Any]:
    if violation := find_limit_violation(body):
        raise build_invalid_query_error(violation)
    try:
        return _decode_object(body)
    except ValueError as error:
        raise build_invalid_query_error(f"the body must be a JSON object: {error}") from None


def _check_names(values: Mapping[str, object], allowed_names: set[str]) -> None:
    for name in values:
        if name not in allowed_names:
            raise build_invalid_query_error(
                f"unknown field {name!r}; the fields are {', '.join(sorted(allowed_names))}"
            )
