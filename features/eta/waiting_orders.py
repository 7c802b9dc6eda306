"""The courier's other orders as a padded sequence, which is the second input of MSTN4PAT."""

import numpy as np

from curbcast.features.eta.columns import Array, RequestColumns
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.snapshots import ORDER_LAYOUT


def build_waiting_order_features(requests: EtaRequests, *, awaiting_delivery: bool = False) -> tuple[Array, Array]:
    """Return the features of the other waiting orders of `requests`, and the `hash_order_id` of each.

    With `awaiting_delivery`, carried orders are included, and each order also has the features of its drop-off.
    They are shaped (requests, orders, features) and (requests, orders), and padded with zeros.
    """
    # The copy has the related rows of each request in turn, and no others.
    requests = requests.select_rows(np.arange(len(requests)))
    counts = requests.rows["related_count"]
    others = RequestColumns(requests.related, ORDER_LAYOUT)
    now = requests["now"].repeat(counts)
    # Trained models depend on this order.
    features = {
        "present": np.ones(len(others)),
        "lat": others["lat"],
        "lng": others["lng"],
        "elapsed_s": (now - others["assigned_at"]) / 1000,
        "pickup_by_s": (others["pickup_by"] - now) / 1000,
    }
    is_waiting = np.isnan(others["picked_up_at"]) | awaiting_delivery
    if awaiting_delivery:
        features |= {
            "dropoff_lat": others["dropoff_lat"],
            "dropoff_lng": others["dropoff_lng"],
            "carried_s": (now - others["picked_up_at"]) / 1000,
            "deliver_by_s": (others["deliver_by"] - now) / 1000,
        }
    row_indices = np.repeat(np.arange(len(requests)), counts)[is_waiting]
    sequence_indices = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
    shape = (len(requests), sequence_indices.max(initial=0) + 1)
    padded_features = np.zeros((*shape, len(features)), np.float32)
    padded_features[row_indices, sequence_indices] = np.array(list(features.values())).T[is_waiting]
    padded_hashes = np.zeros(shape, np.int64)
    padded_hashes[row_indices, sequence_indices] = others["key_hash"][is_waiting]
    return padded_features, padded_hashes
