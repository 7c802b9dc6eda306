"""`ViewCatalog`: which views the stored state has, and from when each accumulator has all its events.

It needs no kernel, so a deployment without views runs it too, and deletes what earlier views have left.
"""

from collections.abc import Iterable, Iterator
from typing import Any, override

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.listeners import OnlineStoreListener, RestoreListener
from curbcast.features.operator import Operator
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable, EncodedRows, StateTable, TableChanges
from curbcast.features.views.accumulators import Accumulator, build_accumulator, list_accumulators, list_aggregations
from curbcast.schemas.definitions import read_features_text
from curbcast.schemas.settings import MINUTE

# By whether the table is keyed.
CELL_TABLE_NAMES = {False: "view-cells", True: "view-shard-cells"}
VIEWS_OPERATOR_NAME = "views"
ONLINE_KEY_PREFIX = "features:"
# The table and the key of the text of the features file, which a command needs to change the stored cells.
DEFINITIONS_TABLE = "view-definitions"
DEFINITIONS_KEY = "text"


class Coverage(Struct, array_like=True, frozen=True, gc=False):
    """What an accumulator has of one scope's events. Pings have their shard's scope, and others the broadcast one."""

    shard: int
    accumulator_id: int
    # It has every event from this time on. 0 means every event that the state has seen.
    from_ms: int
    # Whether the events from before it was added are still to be read from Kafka.
    needs_backfill: bool
    # The next offset of each `topic/partition` when it was added, once a worker has recorded them.
    end_offsets: tuple[tuple[str, int], ...] | None = None
    # A backfill adds keys in the order of their codes, and has added those up to this one.
    last_backfilled_key: float = -1.0


class ViewCatalog(Operator, RestoreListener, OnlineStoreListener):
    name = "view-catalog"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.accumulators = list_accumulators(context.definitions)
        tables = context.tables
        # By whether the table is keyed.
        self._coverages = {
            False: tables.create_table("view-coverage", Coverage),
            True: tables.create_table("view-shard-coverage", Coverage, keyed=True),
        }
        # By accumulator id: the inclusive range of event times that seeds cover.
        self.seeded_ranges = tables.create_table("view-seeds", tuple[int, int])
        # By the name of each view that has a hash in the online store.
        self._fingerprints = tables.create_table("view-fingerprints", str)
        self._definitions = tables.create_table(DEFINITIONS_TABLE, str)
        self._obsolete_keys: list[str] = []
        # By feature name, for the aggregations that were added to an existing state.
        self._full_at_ms: dict[str, int] = {}
        if not self.accumulators:
            for keyed, name in CELL_TABLE_NAMES.items():
                tables.register_table(_ObsoleteTable(name, keyed, context.ownership.shards))

    @override
    def on_restore(self) -> None:
        """Forget the accumulators and views that are no longer declared, and record those that are new."""
        keys = {str(accumulator.id) for accumulator in self.accumulators}
        tables: list[StateTable[Any]] = [*self._coverages.values(), self.seeded_ranges]
        for table in tables:
            for key in [key for key in table if key.partition(":")[0] not in keys]:
                table.remove_row(key)
        watermark_ms = self.context.watermark_ms
        # Events within a minute of the watermark have been applied too.
        from_ms = watermark_ms + MINUTE if watermark_ms else 0
        for accumulator in self.accumulators:
            for scope in self._list_scopes(accumulator):
                if f"{accumulator.id}:{scope}" not in self._coverages[accumulator.is_on_pings]:
                    self.put_coverage(Coverage(scope, accumulator.id, from_ms, needs_backfill=watermark_ms > 0))
        fingerprints = {view.name: view.fingerprint for view in self.context.definitions.views}
        for name in [name for name, stored in self._fingerprints.items() if stored != fingerprints.get(name)]:
            self._fingerprints.remove_row(name)
            self._obsolete_keys.append(ONLINE_KEY_PREFIX + name)
        for name in fingerprints.keys() - self._fingerprints.keys():
            self._fingerprints.put_row(name, fingerprints[name])
        if self.accumulators:
            self._definitions.put_row(DEFINITIONS_KEY, read_features_text(self.context.settings))
        else:
            self._definitions.remove_row(DEFINITIONS_KEY)
        self.refresh_coverage()

    def put_coverage(self, coverage: Coverage) -> None:
        """Add or replace `coverage`."""
        table = self._coverages[coverage.shard != BROADCAST_SCOPE]
        table.put_row(f"{coverage.accumulator_id}:{coverage.shard}", coverage)

    def list_pending_backfills(self) -> list[Coverage]:
        """Return the coverages with `needs_backfill`."""
        return [row for table in self._coverages.values() for row in table.values() if row.needs_backfill]

    def list_filling_features(self, ts: int) -> frozenset[str]:
        """Return the names of the features whose window at `ts` lacks events from before they were added."""
        return frozenset(name for name, full_at_ms in self._full_at_ms.items() if ts < full_at_ms)

    def refresh_coverage(self) -> None:
        """Call this after a change to the coverages or to `seeded_ranges`."""
        self._full_at_ms = {
            aggregation.feature_name: full_at_ms
            for aggregation in list_aggregations(self.context.definitions)
            if (full_at_ms := self._compute_full_at_ms(build_accumulator(aggregation)))
        }

    def _compute_full_at_ms(self, accumulator: Accumulator) -> int:
        """Return the first time at which the window of `accumulator` begins within what it covers."""
        from_ms = max((coverage.from_ms for coverage in self._iter_coverages(accumulator)), default=0)
        seeded_from_ms, seeded_until_ms = self.seeded_ranges.get(str(accumulator.id)) or (from_ms, 0)
        step_ms = accumulator.step_ms
        if seeded_until_ms + max(step_ms, MINUTE) >= from_ms:
            from_ms = min(from_ms, seeded_from_ms)
        return -(-from_ms // step_ms) * step_ms + accumulator.window_ms if from_ms else 0

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        if self._obsolete_keys and self.context.ownership.is_leader:
            updates.deleted_keys += self._obsolete_keys
            self._obsolete_keys = []

    @override
    def schedule_key_rewrite(self, key: str) -> bool:
        """Accept the loss of a hash whose view is no longer declared, since it is about to be deleted."""
        view_keys = (ONLINE_KEY_PREFIX + view.name for view in self.context.definitions.views)
        return key.startswith(ONLINE_KEY_PREFIX) and key not in view_keys

    def _list_scopes(self, accumulator: Accumulator) -> Iterable[int]:
        if accumulator.is_partial:
            return ()
        return self.context.ownership.shards if accumulator.is_on_pings else (BROADCAST_SCOPE,)

    def _iter_coverages(self, accumulator: Accumulator) -> Iterator[Coverage]:
        for scope in self._list_scopes(accumulator):
            if coverage := self._coverages[accumulator.is_on_pings].get(f"{accumulator.id}:{scope}"):
                yield coverage


class _ObsoleteTable(CheckpointedTable):
    """Deletes each row that it loads. If it is `keyed`, it does so in all of `shards`."""

    def __init__(self, name: str, keyed: bool, shards: Iterable[int]) -> None:
        self.name = name
        self.keyed = keyed
        self._scopes = list(shards) if keyed else [BROADCAST_SCOPE]
        self._keys: list[str] = []

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        self._keys += (key for key, _ in rows)

    @override
    def encode_rows(self) -> EncodedRows:
        return {}

    @override
    def adopt_rows(self, source: _ObsoleteTable, scopes: Iterable[int]) -> None:
        self._keys = source._keys

    @override
    def take_changes(self) -> TableChanges:
        removed_keys = {(scope, key) for key in self._keys for scope in self._scopes}
        self.discard_changes()
        return removed_keys, {}

    @override
    def discard_changes(self) -> None:
        self._keys = []

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        return 0
