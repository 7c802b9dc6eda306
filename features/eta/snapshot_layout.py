"""The columns of the snapshot that an order's pickup and delivery requests share."""

from curbcast.features.eta import delivery_features, pickup_features
from curbcast.features.eta.columns import ColumnLayout
from curbcast.features.eta.snapshots import BASE_COLUMNS

# The values that are captured at an order's assignment, and reused for its updates.
ASSIGNMENT_COLUMNS = ("current_eta_at", *pickup_features.FEATURE_SET.captured_names, *delivery_features.CAPTURED_NAMES)
SNAPSHOT_LAYOUT = ColumnLayout((*BASE_COLUMNS, *ASSIGNMENT_COLUMNS))
