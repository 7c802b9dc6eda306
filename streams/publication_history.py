"""Decides which predictions were already published, while events are processed again after Redis lost their state."""

import re
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from curbcast.features.operator import NEVER
from curbcast.models.spec import TaskSpec
from curbcast.schemas.predictions import Prediction, are_same_request

_REUSE_NUMBER_PATTERN = re.compile(r"^([^:#]+)#\d+(?=:)")


class RepeatedPrediction(NamedTuple):
    recomputed: Prediction
    # None if the output topic no longer has it.
    published: Prediction | None


class TopicHistory:
    """An index of the records in one output topic. Ids are kept as 64-bit hashes, which are valid in this process."""

    def __init__(
        self, spec: TaskSpec[Any], values: Iterable[bytes | None], keeps_values: bool, is_complete: bool
    ) -> None:
        """Index `values`, the records of the topic of `spec` in offset order.

        With `keeps_values`, keep the records, except updates that a later one supersedes.
        `is_complete` is False if retention may have deleted earlier records.
        """
        self._spec = spec
        self._is_complete = is_complete
        self._decode_record = msgspec.json.Decoder(spec.record_type).decode
        # By the record's index in the topic, as are the three arrays.
        self._values: dict[int, bytes] = {}
        self._id_hashes = array("q")
        self._event_times_ms = array("q")
        unnumbered_hashes = array("q")
        # By Kafka key: the record's index and value.
        latest_updates: dict[str, tuple[int, bytes]] = {}
        for value in filter(None, values):
            try:
                record = self._decode_record(value)
            except msgspec.DecodeError:
                continue  # No worker wrote it.
            index = len(self._id_hashes)
            self._id_hashes.append(hash(record.id))
            self._event_times_ms.append(spec.get_event_time(record))
            unnumbered_hashes.append(_hash_unnumbered_id(record.id))
            if not keeps_values:
                continue
            if not spec.is_update(record):
                self._values[index] = value
                continue
            key = getattr(record, spec.key_field)
            latest = latest_updates.get(key)
            if latest is None or self._supersedes_update(index, latest[0]):
                latest_updates[key] = (index, value)
        self._values |= dict(latest_updates.values())
        # The latest event time of any record, or 0 if there is none.
        self.max_event_time_ms = max(self._event_times_ms, default=0)
        hashes = np.frombuffer(unnumbered_hashes, np.int64)
        self._sorted_indices = np.argsort(hashes, stable=True)
        self._sorted_hashes = hashes[self._sorted_indices]

    def split_records(
        self, records: list[Prediction], replayed_until_ms: int
    ) -> tuple[list[Prediction], list[RepeatedPrediction]]:
        """Return those of `records` that must be published, and those whose published values the state should hold.

        Records with event times up to `replayed_until_ms` come from events that had been processed before.
        """
        hashes = [_hash_unnumbered_id(record.id) for record in records]
        starts = self._sorted_hashes.searchsorted(hashes, "left").tolist()
        ends = self._sorted_hashes.searchsorted(hashes, "right").tolist()
        unpublished: list[Prediction] = []
        repeated: list[RepeatedPrediction] = []
        for record, start, end in zip(records, starts, ends, strict=True):
            event_time_ms = self._spec.get_event_time(record)
            if start < end:
                candidates = self._sorted_indices[start:end].tolist()
                index = self._find_published_index(record, candidates, is_replayed=event_time_ms <= replayed_until_ms)
                if index is not None:
                    if value := self._values.get(index):
                        repeated.append(RepeatedPrediction(record, self._decode_record(value)))
                    continue
            if event_time_ms > replayed_until_ms:
                unpublished.append(record)
            elif self._spec.is_update(record):
                pass  # The schedule of updates depends on timing, so a replay's ids differ from the published ones.
            elif not self._is_complete and event_time_ms < (self.max_event_time_ms or NEVER):
                repeated.append(RepeatedPrediction(record, None))
            else:
                unpublished.append(record)
        return unpublished, repeated

    def _supersedes_update(self, index: int, earlier_index: int) -> bool:
        is_duplicate = self._id_hashes[index] == self._id_hashes[earlier_index]
        return not is_duplicate and self._event_times_ms[index] >= self._event_times_ms[earlier_index]

    def _find_published_index(self, record: Prediction, candidates: list[int], is_replayed: bool) -> int | None:
        """Return the first of `candidates`, whose ids differ at most in their number, that `record` repeats.

        If `is_replayed`, the published record may have another number, since a rebuild counts only the orders that
        Kafka still has. It may also have another time, if the order's assignments were then read in another order.
        """
        event_time_ms = self._spec.get_event_time(record)
        same_id = [index for index in candidates if self._id_hashes[index] == hash(record.id)]
        same_time = [index for index in candidates if are_same_request(self._event_times_ms[index], event_time_ms)]
        matches = [index for index in same_id if index in same_time]
        if is_replayed:
            matches += same_time + same_id
        return matches[0] if matches else None


def _hash_unnumbered_id(prediction_id: str) -> int:
    """Hash `prediction_id` without the number of a reused order id, as in `promise#2:a`."""
    return hash(_REUSE_NUMBER_PATTERN.sub(r"\1", prediction_id) if "#" in prediction_id else prediction_id)


class PublicationHistory:
    """The `TopicHistory` of each task, by name, and how much of the current batch had been processed before."""

    def __init__(self, histories: dict[str, TopicHistory]) -> None:
        self._histories = histories
        self.max_event_time_ms = max((history.max_event_time_ms for history in histories.values()), default=0)
        self._max_replayed_time_ms = self.max_event_time_ms
        self._replayed_until_ms = 0

    def start_batch(self, replayed_times_ms: Iterable[int], new_times_ms: Iterable[int]) -> None:
        """Receive the times of the next batch's events: those that had been processed before, and the others."""
        self._max_replayed_time_ms = max(self._max_replayed_time_ms, max(replayed_times_ms, default=0))
        self._replayed_until_ms = min(self._max_replayed_time_ms, min(new_times_ms, default=NEVER) - 1)

    def split_records(
        self, task_name: str, records: list[Prediction]
    ) -> tuple[list[Prediction], list[RepeatedPrediction]]:
        """Like `TopicHistory.split_records`, for the `records` that `task_name` made in the current batch."""
        return self._histories[task_name].split_records(records, self._replayed_until_ms)
