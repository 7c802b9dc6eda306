"""Joins the requests of a `RowwiseTask` with the labels that arrive later, for live evaluation and training."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

from curbcast.features.operator import Label, PredictionRequest


class PendingStore[K, V](Protocol):
    """Holds the values that await a label: a `StateTable` or an `InMemoryStore`."""

    def get(self, key: K, /) -> V | None: ...

    def put_row(self, key: K, row: V, /) -> None: ...

    def remove_row(self, key: K, /) -> V | None: ...


class InMemoryStore[K, V](dict[K, V]):
    """A `PendingStore` that is not checkpointed. Beyond `max_rows` keys, it evicts the one inserted first."""

    def __init__(self, max_rows: int | None = None) -> None:
        super().__init__()
        self._max_rows = max_rows

    def put_row(self, key: K, row: V) -> None:
        self[key] = row
        if self._max_rows is not None and len(self) > self._max_rows:
            del self[next(iter(self))]

    def remove_row(self, key: K) -> V | None:
        return self.pop(key, None)


@dataclass(frozen=True, kw_only=True)
class JoinWindow[V]:
    """A label matches a pending value only from `min_delay_ms` to `max_delay_ms` after `get_start_ms(value)`."""

    get_start_ms: Callable[[V], int]
    max_delay_ms: int
    min_delay_ms: int | None = None

    def has_closed(self, pending: V, timestamp_ms: int) -> bool:
        return timestamp_ms - self.get_start_ms(pending) > self.max_delay_ms

    def contains_time(self, pending: V, timestamp_ms: int) -> bool:
        delay_ms = timestamp_ms - self.get_start_ms(pending)
        return delay_ms <= self.max_delay_ms and (self.min_delay_ms is None or delay_ms >= self.min_delay_ms)


class LabelJoin[K, V]:
    """A stream-stream join that keeps one pending value `V` for each key `K` in `store`.

    Without a `window`, a label matches however late it is. A label removes its pending value, unless
    `allow_multiple_labels` is set; the store must then expire its rows. `get_request_key` and `get_label_key` are
    for a join on something other than the events' `key`.
    """

    def __init__(
        self,
        store: PendingStore[K, V],
        *,
        window: JoinWindow[V] | None = None,
        allow_multiple_labels: bool = False,
        get_request_key: Callable[[PredictionRequest[Any]], K] = attrgetter("key"),
        get_label_key: Callable[[Label[Any]], K] = attrgetter("key"),
    ) -> None:
        self._store = store
        self._window = window
        self._allow_multiple_labels = allow_multiple_labels
        self._get_request_key = get_request_key
        self._get_label_key = get_label_key

    def join_events[F, L](
        self,
        events: Iterable[PredictionRequest[F] | Label[L]],
        update_pending: Callable[[PredictionRequest[F], V | None], V | None],
    ) -> Iterator[tuple[V, Label[L]]]:
        """Pass each of `events` to `add_request` or `match_label`, and yield each match as (pending value, label).

        It is lazy: the caller has handled a match before `update_pending` sees the next request.
        """
        for event in events:
            if isinstance(event, PredictionRequest):
                self.add_request(event, update_pending)
            elif (pending := self.match_label(event)) is not None:
                yield pending, event

    def add_request[F](
        self, request: PredictionRequest[F], update_pending: Callable[[PredictionRequest[F], V | None], V | None]
    ) -> None:
        """Store `update_pending(request, previous)` under the key of `request`, unless it returns None.

        `previous` is the key's pending value, or None if there is none or its window has closed.
        """
        key = self._get_request_key(request)
        previous = self._store.get(key)
        if previous is not None and self._window and self._window.has_closed(previous, request.ts):
            previous = None
        pending = update_pending(request, previous)
        if pending is not None:
            self._store.put_row(key, pending)

    def match_label(self, label: Label[Any]) -> V | None:
        """Return the pending value that `label` belongs to, or None if there is none within the window."""
        key = self._get_label_key(label)
        pending = self._store.get(key) if self._allow_multiple_labels else self._store.remove_row(key)
        if pending is not None and self._window and not self._window.contains_time(pending, label.ts):
            return None
        return pending
