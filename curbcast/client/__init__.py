"""The typed client: publishes events, iterates over predictions and reads the online store."""

from curbcast.client.client import Client
from curbcast.client.predictions import Predictions
from curbcast.client.state import StateReader
from curbcast.schemas.errors import BadRecord, CurbcastError
from curbcast.schemas.events import OrderEvent, Ping, Report, RideEvent, SourceEvent
from curbcast.schemas.extra_values import build_extras
from curbcast.schemas.predictions import (
    DeadLetter,
    DeliveryEta,
    FeatureLog,
    OdDemand,
    ParkingDifficulty,
    PickupEta,
    TripEta,
)
from curbcast.schemas.queries import Explanation, OrderQuote, QueryError, QuotedEta
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.redis_client import RedisUnavailable
from curbcast.streams.kafka.clients import KafkaUnavailable

__all__ = [
    "BadRecord",
    "Client",
    "CurbcastError",
    "DeadLetter",
    "DeliveryEta",
    "Explanation",
    "FeatureLog",
    "KafkaUnavailable",
    "OdDemand",
    "OrderEvent",
    "OrderQuote",
    "ParkingDifficulty",
    "PickupEta",
    "Ping",
    "Predictions",
    "QueryError",
    "QuotedEta",
    "RedisUnavailable",
    "Report",
    "RideEvent",
    "Settings",
    "SourceEvent",
    "StateReader",
    "TripEta",
    "build_extras",
]
