"""Pending changes to the online store (the public Redis keys), as plain data. Keys here have no prefix."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

# Workers write these hashes in full after each restore. The checkpoint store detects the loss of any other.
HASHES_REWRITTEN_ON_RESTORE = frozenset({"accuracy", "intervals", "loads", "parking", "zones"})


class MergeRule(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How to merge a JSON object with the stored one, for a key that several workers write.

    The object with the greater `version_fields` wins, and the new one wins a tie. They are compared in order, numbers
    by value and strings by bytes, and a stored object that lacks one loses. Each of `write_once_fields` keeps the first
    non-null value that was written, whichever object wins, unless the objects differ in the number `generation_field`.
    """

    version_fields: tuple[str, ...]
    write_once_fields: tuple[str, ...]
    generation_field: str | None = None


class OnlineStoreUpdates:
    """Changes that are written atomically with one checkpoint: deletions first, then everything else."""

    def __init__(self, is_busy: bool = False) -> None:
        # True while the event rate is high: producers should then spread deferrable updates over several checkpoints.
        self.is_busy = is_busy
        # True if a producer has deferred updates, so that another checkpoint must follow soon.
        self.is_incomplete = False
        self.deleted_keys: list[str] = []
        self.strings: dict[str, bytes] = {}
        # JSON objects by key, grouped by the rule that merges them with the stored values.
        self.documents: defaultdict[MergeRule, dict[str, bytes]] = defaultdict(dict)
        # For each rule, the keys to delete unless their first version field exceeds the given value.
        self.expired_documents: defaultdict[MergeRule, dict[str, int]] = defaultdict(dict)
        self.hash_fields: defaultdict[str, dict[str, bytes | int | float]] = defaultdict(dict)
        # Hash fields that are generated in the checkpoint writer's thread, while they are written.
        self.lazy_hash_fields: dict[str, Iterator[tuple[str, float]]] = {}
        self.deleted_hash_fields: defaultdict[str, list[str]] = defaultdict(list)
        # For each geo set, the flat arguments of GEOADD: longitude, latitude, member, longitude...
        self.geo_members: defaultdict[str, list[float | str]] = defaultdict(list)
        self.deleted_geo_members: defaultdict[str, list[str]] = defaultdict(list)

    def get_changed_hash_keys(self) -> set[str]:
        """Return the keys of the hashes in which fields are written or deleted."""
        return {*self.hash_fields, *self.lazy_hash_fields, *self.deleted_hash_fields}

    def iter_hashes(self) -> Iterator[tuple[str, Iterable[tuple[str, bytes | float]]]]:
        """Yield the key and the (field, value) pairs of each changed hash. The pairs can be iterated only once."""
        yield from ((key, values.items()) for key, values in self.hash_fields.items())
        yield from self.lazy_hash_fields.items()
