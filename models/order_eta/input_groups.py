"""The groups of feature columns that an explanation replaces with a reference value."""

from collections import defaultdict

import numpy as np

from curbcast.features.eta.delivery_providers.history import DeliveryHistoryValues
from curbcast.features.eta.pickup_providers.history import HistoryValues
from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.task import OrderEtaTask

STORE_HISTORY = "store_history"
TRAFFIC = "traffic"
PARKING = "parking"

_FUNCTIONS_WITH_ZERO_DEFAULT = ("count", "sum", "distinct_count")
_HISTORY_FEATURE_NAMES = (*HistoryValues._fields, *DeliveryHistoryValues._fields)
_HISTORY_GROUPS_BY_PREFIX = {"courier": "courier_history", "dropoff": "dropoff_history", "city": TRAFFIC}


def list_group_columns(task: OrderEtaTask) -> dict[str, list[int]]:
    """Return the indexes into the `feature_names` of `task`, by group. A declared view is one group."""
    cross_model_groups = {name: group for group, names in task.cross_model_groups.items() for name in names}
    columns_by_group = defaultdict(list)
    for index, name in enumerate(task.feature_names):
        if name not in task.feature_set.layout.index:
            columns_by_group[name.partition(".")[0]].append(index)
        elif name in _HISTORY_FEATURE_NAMES:
            columns_by_group[_HISTORY_GROUPS_BY_PREFIX.get(name.partition("_")[0], STORE_HISTORY)].append(index)
        elif name in cross_model_groups:
            columns_by_group[cross_model_groups[name]].append(index)
    return dict(columns_by_group)


def build_reference_row(task: OrderEtaTask, missing_value: float) -> Array:
    """Return the value that each grouped feature of `task` has without data: 0, or else `missing_value`."""
    zero_names = set(task.feature_set.layout.names)
    for view in task.context.definitions.views:
        for aggregation in view.aggregations:
            if aggregation.function in _FUNCTIONS_WITH_ZERO_DEFAULT:
                zero_names.add(aggregation.feature_name)
    return np.array([0 if name in zero_names else missing_value for name in task.feature_names])
