"""Builds the query API's OpenAPI description from the event and response types."""

from typing import Any

import msgspec

from curbcast.features.views.categories import CITY_KEY
from curbcast.schemas.definitions.model import FeatureDefinitions
from curbcast.schemas.events import EXTRAS_KEY, OrderEvent, RideEvent
from curbcast.schemas.queries import (
    EXPLANATION_PATH,
    FEATURES_PATH,
    MAX_BODY_BYTES,
    MAX_QUEUED_QUERIES,
    ORDER_QUOTE_PATH,
    TRIP_QUOTE_PATH,
    CandidateCount,
    CandidateIds,
    Explanation,
    FeatureValues,
    OrderQuotes,
    QuotedEta,
)
from curbcast.streams.query.request_parser import DEFAULT_EXPLAINED_TASK, PLACEHOLDER_FIELDS

OPENAPI_PATH = "/openapi.json"

type _Json = dict[str, Any]

_ERROR_DESCRIPTIONS = {
    "401": "The bearer token is missing or wrong.",
    "403": "The Host or Origin header is not allowed.",
    "404": "The order, model or view is unknown, or the order has no current ETA.",
    "413": f"The body is longer than {MAX_BODY_BYTES} bytes.",
    "422": "A field is missing, unknown or invalid.",
    "429": f"{MAX_QUEUED_QUERIES} queries are already waiting. Retry.",
    "503": "A shard is moving, or a worker is behind. Retry.",
}
_ERROR_SCHEMA = {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}


def build_openapi_description(definitions: FeatureDefinitions) -> _Json:
    """Return the OpenAPI 3.1 document. Its requests include the extra fields of `definitions`."""
    (quotes, eta, explanation, features), components = msgspec.json.schema_components(
        [OrderQuotes, QuotedEta, Explanation, FeatureValues], ref_template="#/components/schemas/{name}"
    )
    order_schema = _build_request_schema(OrderEvent, "orders", definitions)
    order_schema["properties"] |= {
        "courier_ids": msgspec.json.schema(CandidateIds),
        "nearest": msgspec.json.schema(CandidateCount),
    }
    order_schema |= {"required": ["lat", "lng"], "oneOf": [{"required": ["courier_ids"]}, {"required": ["nearest"]}]}
    trip_schema = _build_request_schema(RideEvent, "trips", definitions)
    trip_schema["required"] = ["origin_lat", "origin_lng", "dest_lat", "dest_lng"]
    order_operation = _build_operation("quote_order", "Quote an order for given or nearest couriers", quotes)
    trip_operation = _build_operation("quote_trip", "Quote a trip", eta)
    explanation_operation = _build_operation("explain_order", "Explain an order's current ETA", explanation)
    features_operation = _build_operation("get_features", "Get a view's current values", features)
    return {
        "openapi": "3.1.0",
        "info": {"title": "curbcast query API", "version": "1", "description": "`ts` defaults to now."},
        "security": [{}, {"token": []}],
        "paths": {
            ORDER_QUOTE_PATH: {"post": order_operation | _build_request_body(order_schema)},
            TRIP_QUOTE_PATH: {"post": trip_operation | _build_request_body(trip_schema)},
            EXPLANATION_PATH: {
                "get": explanation_operation | _build_parameters("order_id", "model", DEFAULT_EXPLAINED_TASK)
            },
            FEATURES_PATH: {"get": features_operation | _build_parameters("view", "key", CITY_KEY)},
        },
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_request_schema(event_type: type, table: str, definitions: FeatureDefinitions) -> _Json:
    _, components = msgspec.json.schema_components([event_type])
    properties = components[event_type.__name__]["properties"]
    for name in (*PLACEHOLDER_FIELDS[table], EXTRAS_KEY):
        del properties[name]
    for field in definitions.get_fields(table):
        properties[field.name] = {"type": ["number" if field.kind == "number" else "string", "null"]}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _build_operation(operation_id: str, summary: str, response_schema: _Json) -> _Json:
    responses = {
        status: {"description": description} | _build_content(_ERROR_SCHEMA)
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    success = {"description": "The answer."} | _build_content(response_schema)
    return {"operationId": operation_id, "summary": summary, "responses": {"200": success} | responses}


def _build_request_body(schema: _Json) -> _Json:
    return {"requestBody": {"required": True} | _build_content(schema)}


def _build_parameters(required_name: str, optional_name: str, default: str) -> _Json:
    return {
        "parameters": [
            {"name": required_name, "in": "query", "required": True, "schema": {"type": "string"}},
            {"name": optional_name, "in": "query", "schema": {"type": "string", "default": default}},
            {"name": "ts", "in": "query", "schema": {"type": "integer"}},
        ]
    }


def _build_content(schema: _Json) -> _Json:
    return {"content": {"application/json": {"schema": schema}}}
