"""Iterates over the typed records of an output topic, and drops the duplicates of at-least-once delivery."""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Self

import msgspec

from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import (
    DEAD_LETTERS_TOPIC,
    FEATURE_LOG_TOPIC,
    DeadLetter,
    FeatureLog,
    Prediction,
    are_same_request,
)
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.topic_reader import TopicReader

DEFAULT_DEDUPLICATION_CAPACITY = 500_000
OUTPUT_RECORD_TYPES: dict[str, type[Prediction | DeadLetter]] = {
    **PREDICTION_TOPICS,
    FEATURE_LOG_TOPIC: FeatureLog,
    DEAD_LETTERS_TOPIC: DeadLetter,
}
_TOPICS_BY_RECORD_TYPE: dict[type, str] = {record_type: topic for topic, record_type in OUTPUT_RECORD_TYPES.items()}
_POLL_TIMEOUT_S = 0.2


class RecordDeduplicator:
    """Detects duplicates among the last `capacity` distinct records."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # The event times of each key's records, oldest record first.
        self._times_by_key: dict[Hashable, tuple[int, ...]] = {}
        self._eviction_queue: deque[Hashable] = deque()

    def add_if_new(self, record: Prediction | DeadLetter) -> bool:
        """Remember `record`, and return False if it is a duplicate."""
        key: Hashable
        if isinstance(record, DeadLetter):
            key = (record.topic, record.partition, record.offset)
        else:
            # The predictions of two tasks may share an id.
            key = (record.task, record.id) if isinstance(record, FeatureLog) else record.id
        ts = getattr(record, "ts", 0)
        times_ms = self._times_by_key.get(key, ())
        if times_ms and any(are_same_request(ts, other_ms) for other_ms in times_ms):
            return False
        self._times_by_key[key] = (*times_ms, ts)
        self._eviction_queue.append(key)
        if len(self._eviction_queue) > self._capacity:
            oldest_key = self._eviction_queue.popleft()
            if remaining_times_ms := self._times_by_key.pop(oldest_key)[1:]:
                self._times_by_key[oldest_key] = remaining_times_ms
        return True


class Predictions[Output: Prediction | DeadLetter]:
    """The iterator that `Client.predictions` returns. It yields the first of duplicate records. Not thread-safe."""

    def __init__(
        self,
        settings: Settings,
        kind: type[Output],
        from_beginning: bool,
        follow: bool,
        idle_s: float | None,
        remember: int,
    ) -> None:
        if kind not in _TOPICS_BY_RECORD_TYPE:
            class_names = ", ".join(record_type.__name__ for record_type in _TOPICS_BY_RECORD_TYPE)
            raise CurbcastError(f"`kind` must be one of the classes {class_names}, not {kind!r}")
        self._decoder = msgspec.json.Decoder(kind)
        self._deduplicator = RecordDeduplicator(remember)
        self._idle_timeout_s = math.inf if idle_s is None else idle_s
        self._buffer: deque[Output] = deque()
        topic = settings.topic(_TOPICS_BY_RECORD_TYPE[kind])
        self._reader = TopicReader(settings, topic, follow=follow, tail_count=None if from_beginning else 0)

    def poll(self, timeout_s: float = 0.0) -> list[Output]:
        """Return the records that have arrived, possibly none, after waiting up to `timeout_s` for the first."""
        if not (self._buffer or self._reader.is_finished):
            self._fill_buffer(timeout_s)
        records = list(self._buffer)
        self._buffer.clear()
        return records

    def __iter__(self) -> Iterator[Output]:
        return self

    def __next__(self) -> Output:
        deadline_s = time.monotonic() + self._idle_timeout_s
        while not self._buffer:
            if self._reader.is_finished:
                raise StopIteration
            remaining_s = max(0.0, deadline_s - time.monotonic())
            self._fill_buffer(min(_POLL_TIMEOUT_S, remaining_s))
            if not self._buffer and time.monotonic() >= deadline_s:
                raise StopIteration
        return self._buffer.popleft()

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill_buffer(self, timeout_s: float) -> None:
        """Poll once. An undecodable record raises only after the batch's other records are buffered."""
        first_error = None
        for message in self._reader.poll_messages(timeout_s):
            if (value := message.value()) is None:
                continue
            try:
                record = self._decoder.decode(value)
            except (ValueError, RecursionError) as error:
                first_error = first_error or f"partition {message.partition()}, offset {message.offset()}: {error}"
            else:
                if self._deduplicator.add_if_new(record):
                    self._buffer.append(record)
        if first_error:
            raise CurbcastError(f"cannot decode the record of {self._reader.topic} at {first_error}")
