"""The tables that a worker keeps in memory across a rebalance, and the rule for which of their rows stay valid."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable
from curbcast.streams.checkpoint.contents import CheckpointOffsets, StateVersion
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore

# Catching up from an older replica can take longer than loading one, or need records that Kafka has deleted.
_MAX_AGE_S = 60


@dataclass(kw_only=True)
class RetainedState:
    """A replica of the broadcast state, and the keyed state of `shards`, with no change since their last checkpoint."""

    tables: Mapping[str, CheckpointedTable]
    shards: list[int]
    # Has the token of shard 0 only if the replica equals the broadcast tables that were stored with that token.
    version: StateVersion
    # The input that the replica reflects, which can be ahead of the leader's checkpoint or behind it.
    replica_offsets: CheckpointOffsets
    created_at_s: float = field(default_factory=time.monotonic)

    def find_valid_scopes(self, current_version: StateVersion) -> set[int]:
        """Return the scopes that need no loading, given the `current_version` of the shards that were just fenced."""
        tokens = current_version.fencing_tokens
        unchanged_shards = {shard for shard, token in self.version.fencing_tokens.items() if tokens.get(shard) == token}
        retained_shards = tokens.keys() & set(self.shards)
        is_same_state = current_version.state_id == self.version.state_id and retained_shards <= unchanged_shards
        if not is_same_state or time.monotonic() - self.created_at_s > _MAX_AGE_S:
            return set()
        # The leader writes only the rows that change, so its replica must start from the stored rows.
        if 0 in tokens and 0 not in unchanged_shards:
            return retained_shards
        return {BROADCAST_SCOPE, *retained_shards}

    def transfer_rows(self, tables: Mapping[str, CheckpointedTable], current_version: StateVersion) -> set[int]:
        """Move the rows that are valid at `current_version` into the empty `tables`, and return their scopes.

        The other rows are released, so call it only once.
        """
        scopes = self.find_valid_scopes(current_version)
        for name, table in tables.items():
            if table_scopes := scopes - {BROADCAST_SCOPE} if table.keyed else scopes & {BROADCAST_SCOPE}:
                table.adopt_rows(self.tables[name], table_scopes)
        self.tables = {}
        return scopes


def load_replica(
    tables: Mapping[str, CheckpointedTable], store: RedisCheckpointStore, on_progress: Callable[[], object]
) -> RetainedState | None:
    """Load the broadcast rows of `store` into the empty `tables`, without fencing any shard.

    Returns None if Redis has lost keys. `on_progress` is called after each page. Raises what `fence_shards` raises.
    """
    state_id, _ = store.fence_shards([])
    offsets = store.restore_tables(tables.values(), on_progress=on_progress)
    if store.incomplete_keys:
        return None
    version = StateVersion(state_id, {0: store.restored_leader_token} if store.restored_leader_token else {})
    return RetainedState(tables=tables, shards=[], version=version, replica_offsets=offsets[BROADCAST_SCOPE])
