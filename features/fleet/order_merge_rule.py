"""The merge rules of the `order:<id>` key, which the workers of all the order's couriers write, in any order."""

from functools import cache
from itertools import compress

from msgspec.structs import replace

from curbcast.features.state.online_store_updates import MergeRule

# The document that reflects more events wins. An order keeps its first promises, but not those of an earlier order
# with the same id.
ORDER_MERGE_RULE = MergeRule(
    version_fields=("last_event_at", "revision"),
    write_once_fields=("promise", "delivery_promise"),
    generation_field="reuse_count",
)


@cache
def get_order_merge_rule(keeps_pickup_eta: bool, keeps_delivery_eta: bool) -> MergeRule:
    """Return the rule for a worker that lacks the order's latest pickup or delivery ETA, and so keeps the stored."""
    kept_fields = compress(("latest", "delivery_latest"), (keeps_pickup_eta, keeps_delivery_eta))
    return replace(ORDER_MERGE_RULE, write_once_fields=(*ORDER_MERGE_RULE.write_once_fields, *kept_fields))
