"""Maps courier and request ids to shards."""

from confluent_kafka import murmur2

from curbcast.features.state.ownership import ShardOwnership


def build_shard_ownership(shards: list[int], shard_count: int) -> ShardOwnership:
    """Return the ownership of `shards` out of `shard_count`. Keys map to shards as in Java's default partitioner."""
    return ShardOwnership(frozenset(shards), shard_count, lambda key: murmur2(key.encode(), shard_count))
