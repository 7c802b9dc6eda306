"""Reads back which records were rejected as more than `max_future` ahead of a worker's clock.

That decision depends on when the record is read, so a later reader takes it from the dead-letter topic.
"""

from base64 import b64decode
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from zlib import crc32

import msgspec

from curbcast.schemas.predictions import DEAD_LETTERS_TOPIC, DeadLetter
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.kafka.records import PartitionKey
from curbcast.streams.kafka.topic_reader import TopicReader

# Stored dead letters are recognized by this text.
_REASON_SUFFIX = "ahead of the worker's clock"


def format_future_event_reason(settings: Settings) -> str:
    """Return the dead-letter reason for an event that is more than `settings.max_future` ahead of the wall clock."""
    return f"`ts` is more than `max_future` ({settings.max_future}) {_REASON_SUFFIX}"


class FutureRejections:
    def __init__(
        self, settings: Settings, clock: Callable[[], int], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Read nothing until the first lookup. `clock` returns milliseconds; a read calls `on_progress` regularly."""
        self._settings = settings
        self._clock = clock
        self._on_progress = on_progress
        self._max_future_ms = parse_duration_ms(settings.max_future)
        # A worker cannot reject an event up to this time after the latest read, so its lookup needs no new read.
        self._complete_until_ms = -1
        # By partition, offset and the value's CRC-32, since a truncated log or a recreated topic reuses offsets.
        self._rejection_times_ms: dict[PartitionKey, dict[int, dict[int, int]]] = {}

    def may_include_events(self, topic: str, times_ms: Sequence[int]) -> bool:
        """Return False if `find_rejected_indexes` would find no event at `times_ms`, in any partition of `topic`."""
        self._refresh_rejections(times_ms)
        return any(rejected_topic == topic for rejected_topic, _ in self._rejection_times_ms)

    def find_rejected_indexes(
        self,
        key: PartitionKey,
        times_ms: Sequence[int],
        offsets: Sequence[int],
        get_value: Callable[[int], bytes | None],
    ) -> Collection[int]:
        """Return the indexes of the events that a worker rejected, given their `times_ms` and `offsets` in `key`.

        `get_value` returns the record value at an offset. Raises `KafkaUnavailable` if the dead letters are unreadable.
        """
        self._refresh_rejections(times_ms)
        rejections_by_offset = self._rejection_times_ms.get(key, {})
        indexes_by_offset: dict[int, list[int]] = {}
        for index, offset in enumerate(offsets if rejections_by_offset else ()):
            if offset in rejections_by_offset:
                indexes_by_offset.setdefault(offset, []).append(index)
        rejected_indexes: set[int] = set()
        for offset, indexes in indexes_by_offset.items():
            rejected_at_ms = rejections_by_offset[offset].get(crc32(get_value(offset) or b""))
            if rejected_at_ms is not None:
                # A mapped record can give several events. At least its latest one was rejected.
                latest_ms = max(times_ms[index] for index in indexes)
                max_allowed_ms = min(rejected_at_ms + self._max_future_ms, latest_ms - 1)
                rejected_indexes.update(index for index in indexes if times_ms[index] > max_allowed_ms)
        return rejected_indexes

    def _refresh_rejections(self, times_ms: Sequence[int]) -> None:
        """Read the dead letters, unless the latest read included any rejection of an event at `times_ms`."""
        max_allowed_ms = self._clock() + self._max_future_ms
        # The caller rejects a later event by its own clock.
        if max([ts for ts in times_ms if ts <= max_allowed_ms], default=-1) <= self._complete_until_ms:
            return
        reason_bytes = _REASON_SUFFIX.encode()
        with closing(TopicReader(self._settings, self._settings.topic(DEAD_LETTERS_TOPIC))) as reader:
            for messages in reader.iter_batches():
                self._on_progress()
                for message in messages:
                    if reason_bytes in (value := message.value() or b""):
                        _, published_at_ms = message.timestamp()
                        # A record that is not a dead letter rejects nothing.
                        with suppress(ValueError):
                            self._add_rejection(msgspec.json.decode(value, type=DeadLetter), published_at_ms)
        self._complete_until_ms = max_allowed_ms

    def _add_rejection(self, letter: DeadLetter, published_at_ms: int) -> None:
        rejections_by_offset = self._rejection_times_ms.setdefault((letter.topic, letter.partition), {})
        # A replay publishes the dead letter again, and only the first one has the time of the decision.
        times_by_crc32 = rejections_by_offset.setdefault(letter.offset, {})
        times_by_crc32.setdefault(crc32(b64decode(letter.value_base64)), published_at_ms)
