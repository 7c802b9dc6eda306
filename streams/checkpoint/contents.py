"""What a checkpoint contains, and what identifies the stored rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable
from curbcast.streams.kafka.records import RecordFingerprint


class CheckpointOffsets(msgspec.Struct):
    """The input that one scope's tables reflect. A scope is a shard, or `BROADCAST_SCOPE`.

    For the topics that every worker reads, the broadcast scope's offsets say what was applied to the broadcast state,
    and a shard's offsets say for which events it has published its outputs.
    """

    # The next offset of each `topic/partition`.
    offsets: dict[str, int] = {}
    # A wall-clock time, in milliseconds, that precedes the publishing of every prediction for later offsets.
    published_before_ms: int = 0
    # The watermark and the latest event time read, in milliseconds. Only the broadcast scope has them.
    clock: int = 0
    newest: int = 0
    # For each `topic/partition`, a record that the log had when the offset was stored, at or near that offset.
    fingerprints: dict[str, RecordFingerprint] = {}
    # A log truncation may have removed events up to this time that were applied, but not published by every shard.
    # If a producer sends them again, they are emitted although they are duplicates. Only the broadcast scope has it.
    reemit_until_ms: int = 0


class StateVersion(NamedTuple):
    """Identifies stored rows: a shard's rows change only together with its fencing token."""

    # Differs after the state was deleted and rebuilt.
    state_id: bytes
    # By shard. Empty for a shard without a fence.
    fencing_tokens: Mapping[int, bytes]


@dataclass
class Checkpoint:
    online_store_updates: OnlineStoreUpdates
    offsets_by_scope: dict[int, CheckpointOffsets]
    # Both by scope and table name. Rows are flat: key, value, key, value...
    removed_keys: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    changed_rows: dict[tuple[int, str], list[str | bytes]] = field(default_factory=dict)
    # String keys of the online store that must exist. The write fills `missing_keys` with those that do not.
    audited_keys: Sequence[str] = ()
    missing_keys: Sequence[str] = ()

    def collect_table_changes(self, tables: Iterable[CheckpointedTable]) -> None:
        """Take the changes of `tables`. Those of broadcast state are discarded unless this checkpoint has its scope."""
        for table in tables:
            if not table.keyed and BROADCAST_SCOPE not in self.offsets_by_scope:
                table.discard_changes()
                continue
            removed, changed = table.take_changes()
            for scope, key in removed:
                self.removed_keys.setdefault((scope, table.name), []).append(key)
            for scope, rows in changed.items():
                self.changed_rows[scope, table.name] = rows
