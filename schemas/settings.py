"""The settings, with their defaults and descriptions. `curbcast.settings` loads them."""

import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct

# Durations in milliseconds.
SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

_DURATION_UNITS_MS = {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY}
_Year = Annotated[int, Meta(ge=1974, le=2200)]
_DemandSource = Literal["trips", "orders", "both"]
_Codec = Literal["none", "gzip", "snappy", "lz4", "zstd"]
_DURATION_SETTINGS = ("max_future", "keep_orders", "keep_requests", "keep_couriers", "keep_demand", "keep_places")


def parse_duration_ms(text: str) -> int:
    """Convert `text` such as "15m" to milliseconds. Raises ValueError if it is not a duration."""
    match = re.fullmatch(r"(\d{1,6})([smhd])", text)
    if not match:
        raise ValueError(f"{text!r} is not a duration such as 30s, 15m, 2h or 7d")
    return int(match[1]) * _DURATION_UNITS_MS[match[2]]


def format_option_name(name: str) -> str:
    """Return the command-line option for the setting, table or training option `name`."""
    return "--" + name.replace("_", "-")


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kafka: Annotated[str, Meta(description="Kafka's bootstrap servers")] = "localhost:9092"
    redis: Annotated[str, Meta(description="URL of one Redis primary")] = "redis://localhost:6379"
    prefix: Annotated[str, Meta(description="prefix of topics and keys, and the consumer group")] = "curbcast"
    timezone: Annotated[str, Meta(description="for calendar features and times without an offset")] = "UTC"
    region: Annotated[str | None, Meta(description="for holidays and weekends, such as DE-BY; else by timezone")] = None
    zones: Annotated[str | None, Meta(description="GeoJSON polygons; else the events' zone ids, else H3 cells")] = None
    zone_property: Annotated[str, Meta(description="the GeoJSON property that holds a zone's id")] = "zone"
    interval: Annotated[Literal["15m", "30m", "1h"], Meta(description="demand interval: 15m, 30m or 1h")] = "1h"
    demand_horizon: Annotated[int, Meta(description="intervals in a demand forecast", ge=1, le=24)] = 6
    demand_source: Annotated[_DemandSource, Meta(description="what counts as demand: trips, orders or both")] = "trips"
    refresh: Annotated[str, Meta(description="minimum time between a courier's ping updates, or off")] = "60s"
    models: Annotated[str | None, Meta(description="model directory or URL; without it, fallbacks predict")] = None
    predict: Annotated[str, Meta(description="comma-separated names of the models to run")] = "all"
    mapping: Annotated[str | None, Meta(description="a mapping file, or the name of a built-in one")] = None
    features: Annotated[str | None, Meta(description="a TOML file of extra fields, sources and views")] = None
    derived_features: Annotated[str | None, Meta(description="a Python module or file of feature functions")] = None
    log_features: Annotated[float, Meta(description="share of ETAs whose inputs go to feature-log", ge=0, le=1)] = 0.0
    year: Annotated[_Year | None, Meta(description="the year of times written without one")] = None
    max_future: Annotated[str, Meta(description="how far ahead of the wall clock an event may be")] = "10m"
    keep_orders: Annotated[str, Meta(description="how long an order is kept after its last event")] = "48h"
    keep_requests: Annotated[str, Meta(description="how long the ids of requests and reports are kept")] = "24h"
    keep_couriers: Annotated[str, Meta(description="how long an inactive courier is kept")] = "48h"
    keep_demand: Annotated[str, Meta(description="how long OD counters are kept")] = "29d"
    keep_places: Annotated[str, Meta(description="how long an unused record of a place or courier is kept")] = "28d"
    partitions: Annotated[int, Meta(description="partitions of a ping topic that curbcast creates", ge=1)] = 6
    kafka_options: Annotated[dict[str, str | int | bool], Meta(description="a librdkafka setting; repeatable")] = {}
    kafka_token_provider: Annotated[str | None, Meta(description="MODULE:FUNCTION that returns OAuth tokens")] = None
    kafka_compression: Annotated[_Codec | None, Meta(description="none, gzip, snappy, lz4 or zstd")] = None
    schema_registry: Annotated[str | None, Meta(description="URL of a schema registry, for Avro or Protobuf")] = None
    registry_options: Annotated[dict[str, str | int | bool], Meta(description="a registry client setting")] = {}
    metrics: Annotated[str, Meta(description="HOST:PORT for metrics and health checks, or off")] = "127.0.0.1:9464"
    api: Annotated[str, Meta(description="HOST:PORT for the query API, or off")] = "127.0.0.1:8060"
    api_token: Annotated[str | None, Meta(description="the query API's secret; needed beyond loopback")] = None
    api_names: Annotated[str | None, Meta(description="further query API host names, comma-separated")] = None
    dashboard_host: Annotated[str, Meta(description="the address that the dashboard listens on")] = "127.0.0.1"
    dashboard_token: Annotated[str | None, Meta(description="the dashboard's secret; needed beyond loopback")] = None
    dashboard_names: Annotated[str | None, Meta(description="further dashboard host names, comma-separated")] = None
    dashboard_tiles: Annotated[str | None, Meta(description="URL of background tiles, with {z}/{x}/{y}")] = None
    dashboard_credit: Annotated[str | None, Meta(description="attribution required by the tiles' licence")] = None
    log_format: Annotated[Literal["text", "json"], Meta(description="text or json")] = "text"
    # Not a setting: `load_settings` sets it if no option, variable or file gives `timezone`.
    is_timezone_default: bool = False
    # Not a setting: the text of the `features` file, which `pin_feature_definitions` fixes for a worker's lifetime.
    features_text: str | None = None
    # Not a setting: likewise, the source code of the `derived_features` module.
    derived_features_text: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", self.prefix):
            raise ValueError(
                f"`prefix` takes up to 100 letters, digits, dots, dashes and underscores, not {self.prefix!r}"
            )
        for name, address, port in (("metrics", self.metrics, 9464), ("api", self.api, 8060)):
            if not re.fullmatch(r"off|[\w.-]+:\d{1,5}", address):
                raise ValueError(f"`{name}` takes HOST:PORT, such as 127.0.0.1:{port}, or off, not {address!r}")
        try:
            ZoneInfo(self.timezone)
        except KeyError, ValueError, OSError:
            raise ValueError(f"`timezone` {self.timezone!r} is not an IANA name such as Europe/Berlin") from None
        for name in _DURATION_SETTINGS if self.refresh == "off" else (*_DURATION_SETTINGS, "refresh"):
            try:
                parse_duration_ms(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"`{name}`: {error}") from None
        if parse_duration_ms(self.keep_couriers) < parse_duration_ms(self.keep_orders):
            raise ValueError(
                f"`keep_couriers` must be at least `keep_orders` ({self.keep_orders}), not {self.keep_couriers}"
            )

    def __repr__(self) -> str:
        # The other fields are omitted because URLs and client options can contain passwords.
        return f"Settings(prefix={self.prefix!r}, ...)"

    @property
    def interval_ms(self) -> int:
        return parse_duration_ms(self.interval)

    @property
    def refresh_ms(self) -> int | None:
        return None if self.refresh == "off" else parse_duration_ms(self.refresh)

    def is_predicted(self, task_name: str) -> bool:
        """Return whether `predict` includes the model `task_name`."""
        return self.predict == "all" or task_name in map(str.strip, self.predict.split(","))

    def topic(self, name: str) -> str:
        """Return the Kafka topic `name` with this deployment's prefix."""
        return f"{self.prefix}.{name}"

    def key(self, name: str) -> str:
        """Return the Redis key `name` with this deployment's prefix."""
        return f"{self.prefix}:{name}"


_INTERNAL_FIELDS = ("is_timezone_default", "features_text", "derived_features_text")
SETTING_NAMES = tuple(name for name in Settings.__struct_fields__ if name not in _INTERNAL_FIELDS)
