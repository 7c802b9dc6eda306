"""`Client`: the entry point for user programs. It connects to Kafka and Redis on first use."""

from collections.abc import Iterable
from typing import Self

import msgspec

from curbcast.client.predictions import DEFAULT_DEDUPLICATION_CAPACITY, Predictions
from curbcast.client.publisher import EventPublisher
from curbcast.client.queries import QuerySender, Time
from curbcast.client.state import StateReader
from curbcast.schemas.events import InputEvent
from curbcast.schemas.predictions import DeadLetter, Prediction
from curbcast.schemas.queries import (
    EXPLANATION_PATH,
    FEATURES_PATH,
    ORDER_QUOTE_PATH,
    TRIP_QUOTE_PATH,
    Explanation,
    FeatureValues,
    OrderQuote,
    OrderQuotes,
    QuotedEta,
)
from curbcast.schemas.settings import Settings
from curbcast.settings import override_settings


class Client:
    """Publishes events, iterates over predictions, asks for quotes, and reads the online store through `state`.

    Without `settings`, it loads `curbcast.toml` and the `CURBCAST_*` variables, as the commands do. `overrides`
    replace individual settings in both cases. Raises `CurbcastError` for an unknown or invalid setting.
    """

    def __init__(self, settings: Settings | None = None, **overrides: object) -> None:
        self.settings = override_settings(settings, overrides)
        self.state = StateReader(self.settings)
        self._publisher = EventPublisher(self.settings)
        self._query_sender = QuerySender(self.settings, self.state.workers)

    def publish(self, events: InputEvent | Iterable[InputEvent], *, wait: bool = True) -> int:
        """Validate and send `events`, one or many, and return their count once Kafka has acknowledged them all.

        Raises `BadRecord` at the first invalid event; only the events before it are sent.
        Raises `KafkaUnavailable` if a delivery failed; sending the same events again is safe.
        With `wait=False` it returns immediately, and a later `publish`, `flush` or `close` reports a failure.
        """
        try:
            return self._publisher.send_events(events if isinstance(events, Iterable) else [events])
        finally:
            if wait:
                self.flush()

    def flush(self) -> None:
        """Block until Kafka has acknowledged every event sent. Raises `KafkaUnavailable` if a delivery failed."""
        self._publisher.flush()

    def predictions[Output: Prediction | DeadLetter](
        self,
        kind: type[Output],
        *,
        from_beginning: bool = False,
        follow: bool = True,
        idle_s: float | None = None,
        remember: int = DEFAULT_DEDUPLICATION_CAPACITY,
    ) -> Predictions[Output]:
        """Return an iterator over the output records of the type `kind`.

        The start offsets are fixed by this call, not by the first iteration: the oldest record with
        `from_beginning`, otherwise the next one. Iteration ends at the topic's current end if `follow` is False, or
        after `idle_s` seconds without a new record. The last `remember` ids are kept to drop duplicates.
        """
        return Predictions(
            self.settings, kind, from_beginning=from_beginning, follow=follow, idle_s=idle_s, remember=remember
        )

    def quote_order(
        self,
        lat: float,
        lng: float,
        *,
        courier_ids: Iterable[str | int] | None = None,
        nearest: int | None = None,
        **fields: object,
    ) -> list[OrderQuote]:
        """Return the promises for a pickup at `lat`, `lng` by each of `courier_ids`, or of the `nearest` couriers.

        `fields` are further fields of an `assigned` event, such as `dropoff_lat` or `ts`. The soonest pickup is first.
        Like every query, it changes no state, and raises `QueryError` if it is invalid or no worker can answer.
        """
        if courier_ids is not None:
            fields["courier_ids"] = courier_ids if isinstance(courier_ids, str) else list(courier_ids)
        body = self._query_sender.post_fields(ORDER_QUOTE_PATH, {"lat": lat, "lng": lng, "nearest": nearest} | fields)
        return msgspec.json.decode(body, type=OrderQuotes).quotes

    def quote_trip(
        self, origin_lat: float, origin_lng: float, dest_lat: float, dest_lng: float, **fields: object
    ) -> QuotedEta:
        """Return the ETA of a ride request. `fields` are its further fields, such as `route_eta_s` or `ts`."""
        fields |= {"origin_lat": origin_lat, "origin_lng": origin_lng, "dest_lat": dest_lat, "dest_lng": dest_lng}
        return msgspec.json.decode(self._query_sender.post_fields(TRIP_QUOTE_PATH, fields), type=QuotedEta)

    def explain_order(self, order_id: str | int, model: str = "pickup-eta", *, ts: Time | None = None) -> Explanation:
        """Return the inputs of `model` for `order_id` at `ts`, by default now, and what each group contributes."""
        parameters = {"order_id": order_id, "model": model, "ts": ts}
        body = self._query_sender.get_with_parameters(EXPLANATION_PATH, parameters)
        return msgspec.json.decode(body, type=Explanation)

    def get_features(self, view: str, key: str | int | None = None, *, ts: Time | None = None) -> FeatureValues:
        """Return the values of `view` for `key` at `ts`, by default now. A city-wide view needs no `key`."""
        body = self._query_sender.get_with_parameters(FEATURES_PATH, {"view": view, "key": key, "ts": ts})
        values: FeatureValues = msgspec.json.decode(body)
        return values

    def close(self) -> None:
        """Flush the pending events and close the connections."""
        try:
            self.flush()
        finally:
            self.state.close()
            self._query_sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
