"""Applies a batch's pings to the couriers' positions, range by range, and passes the accepted ones to the listeners."""

from collections import defaultdict

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.accepted_pings import ACCEPTED_PING_DTYPE
from curbcast.features.fleet.courier_routes import UNRESOLVED, CourierRoutes
from curbcast.features.fleet.ping_kernels import (
    IMPOSSIBLE_JUMP,
    MISROUTED,
    NO_FIX,
    RESET_CLOCK,
    SKIP_OUTCOME_COUNT,
    advance_positions,
    find_new_couriers,
)
from curbcast.features.operator import NEVER
from curbcast.schemas.events import Ping
from curbcast.schemas.ping_columns import NO_PINGS, PingColumns

_DIAGNOSTIC_NAMES = {
    NO_FIX: "pings without a fix",
    RESET_CLOCK: "pings from a reset clock",
    IMPOSSIBLE_JUMP: "impossible jumps",
}


class PingProcessor:
    """Call `start_batch`, then `apply_pings_until` with increasing times, then `finish_batch`."""

    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._positions = context.fleet.positions
        self._listeners = context.topology.ping_listeners
        self._pings = NO_PINGS
        self._routes = CourierRoutes(context, self._pings.courier_ids)
        # The index and the time of the first ping that is not applied yet.
        self._next_index = 0
        self.next_ping_ms = NEVER
        # The pings that were accepted since the last `notify_deferred_listeners`.
        self._accepted = np.empty(0, ACCEPTED_PING_DTYPE)
        self._accepted_count = 0
        self._skipped = np.zeros(SKIP_OUTCOME_COUNT, np.int64)
        self._misrouted_pings: defaultdict[int, list[Ping]] = defaultdict(list)

    def apply_pings(self, pings: PingColumns) -> None:
        """Apply all of `pings`, as one batch."""
        self.start_batch(pings)
        self.finish_batch()

    def start_batch(self, pings: PingColumns) -> None:
        """Make `pings` the batch to apply."""
        pings = pings.select_extras(self._context.definitions.ping_layout)
        if pings.courier_ids is not self._routes.courier_ids:
            self._routes = CourierRoutes(self._context, pings.courier_ids)
        self._routes.refresh_rows()
        ping_count = len(pings.rows)
        if ping_count > len(self._accepted):
            self._accepted = np.empty(ping_count, ACCEPTED_PING_DTYPE)
            self._skipped = np.zeros(SKIP_OUTCOME_COUNT + ping_count, np.int64)
        self._pings = pings
        self._next_index = 0
        self.next_ping_ms = pings.rows["ts"].item(0) if ping_count else NEVER

    def apply_pings_until(self, until_ms: int) -> None:
        """Apply the pings up to `until_ms`, which is before `NEVER`, and call the listeners that read orders."""
        if self.next_ping_ms > until_ms:
            return
        start = self._accepted_count
        while True:
            self._next_index, self.next_ping_ms, self._accepted_count = advance_positions(
                self._pings.rows,
                self._next_index,
                until_ms,
                self._context.watermark_ms,
                self._routes.rows,
                self._positions.rows,
                self._accepted,
                self._accepted_count,
                self._skipped,
            )
            if self.next_ping_ms > until_ms:
                break
            self._route_new_couriers(until_ms)
        if self._accepted_count > start:
            self._context.current_pings = self._pings
            for listener in self._listeners:
                if listener.reads_orders:
                    listener.on_pings(self._accepted, start, self._accepted_count)

    def notify_deferred_listeners(self) -> None:
        """Pass the pings that were accepted since the last call to the listeners that do not read orders."""
        if self._accepted_count:
            self._context.current_pings = self._pings
            for listener in self._listeners:
                if not listener.reads_orders:
                    listener.on_pings(self._accepted, 0, self._accepted_count)
            self._accepted_count = 0

    def refresh_routes(self) -> None:
        """Call this after positions may have been removed during a batch."""
        self._routes.refresh_rows()

    def finish_batch(self) -> None:
        """Apply the remaining pings, call every listener, and account for the pings that were skipped."""
        self.apply_pings_until(NEVER - 1)
        self.notify_deferred_listeners()
        counts = self._skipped[:SKIP_OUTCOME_COUNT].tolist()
        if not any(counts):
            return
        for outcome, name in _DIAGNOSTIC_NAMES.items():
            if counts[outcome]:
                self._context.diagnostic_counts[name] += counts[outcome]
        if counts[MISROUTED]:
            self._collect_misrouted_pings(counts[MISROUTED])
        self._skipped[:SKIP_OUTCOME_COUNT] = 0

    def take_misrouted_pings(self) -> dict[int, list[Ping]]:
        """Return the pings of other workers' couriers since the last call, by shard."""
        pings_by_shard = dict(self._misrouted_pings)
        self._misrouted_pings.clear()
        return pings_by_shard

    def _route_new_couriers(self, until_ms: int) -> None:
        """Let the kernel pass the next ping: resolve the batch's routes, or create positions up to `until_ms`."""
        routes = self._routes
        rows = self._pings.rows
        courier_indexes = rows["courier_index"][self._next_index :]
        if routes.rows["slot"].item(courier_indexes.item(0)) == UNRESOLVED:
            routes.resolve_routes(courier_indexes)
            return
        new_indexes = np.empty(len(courier_indexes), np.int64)
        watermark_ms = self._context.watermark_ms
        new_count = find_new_couriers(rows, self._next_index, until_ms, watermark_ms, routes.rows, new_indexes)
        routes.create_positions(new_indexes[:new_count])

    def _collect_misrouted_pings(self, ping_count: int) -> None:
        pings = self._pings.take_rows(self._skipped[SKIP_OUTCOME_COUNT : SKIP_OUTCOME_COUNT + ping_count])
        shards = self._routes.rows["shard"][pings.rows["courier_index"]].tolist()
        for shard, ping in zip(shards, pings.list_pings(), strict=True):
            self._misrouted_pings[shard].append(ping)
