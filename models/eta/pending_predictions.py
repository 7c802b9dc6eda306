"""The checkpointed rows of ETA predictions that await their label: one row for each order or trip."""

from typing import Annotated, Any, Unpack, override

import numpy as np
from numpy.typing import NDArray

from curbcast.features.state.array_table import COMMON_FIELDS, ArrayTable, ArrayTableOptions, RowLayout, Rows
from curbcast.schemas.kernels import ArrayType

# One model version's calibrated prediction for one request.
PREDICTION_DTYPE = np.dtype(
    [
        # A `ModelCode`. If the first half is 0, there is no prediction and the other fields have no meaning.
        ("model_code_0", "<i8"),
        ("model_code_1", "<i8"),
        ("ts", "<i8"),
        ("eta_s", "<f8"),
        ("low_s", "<f8"),
        ("high_s", "<f8"),
        # The calibration's `prediction_count`, including this prediction.
        ("prediction_index", "<i8"),
        # The baselines. One that the request lacks is NaN.
        ("fallback_s", "<f8"),
        ("current_eta_s", "<f4"),
        ("router_s", "<f4"),
        # An index into the task's `prediction_kinds`, or their number for a timer update.
        ("kind", "i1"),
        # The seconds from `ts` to the deadline, and its `compute_deadline_position`. Both are 0 unless one is ahead.
        ("deadline_s", "<f4"),
        ("deadline_position", "<f4"),
    ]
)

# Bounds the size of a row. Beyond it, half of the sampled updates are dropped and the rest count double.
MAX_SAMPLED_UPDATES = 6
# The first index into a row's `predictions`.
ACTIVE = 0
SHADOW = 1
# The second index: the first prediction, the latest update, one of the timer updates, and a systematic sample of the
# other updates.
FIRST = 0
LATEST = 1
TIMER_SAMPLE = 2
FIRST_SAMPLE = 3

# A prime, for a hash of a timestamp.
_HASH_MODULUS = 1_000_003

_HEADER_FIELDS = (
    ("updates_to_skip", "<i4", 0),
    # Each sampled update represents 2 to the power of this many updates.
    ("stride_exponent", "i1", 0),
    ("sample_count", "i1", 0),
    ("timer_update_count", "<i4", 0),
)
# The fields before `predictions`, whose size depends on the task.
_HEADER_DTYPE = np.dtype([field[:2] for field in (*COMMON_FIELDS, *_HEADER_FIELDS)])

# The views of a `PendingTable`, by slot.
type Headers = Annotated[NDArray[np.void], ArrayType(_HEADER_DTYPE, is_strided=True)]
type Predictions = Annotated[NDArray[np.void], ArrayType(PREDICTION_DTYPE, ndim=3, is_strided=True)]
type DirtyFlags = Annotated[NDArray[np.bool_], ArrayType(np.bool_, is_strided=True)]
# One item of `Headers`, one slot of `Predictions`, and one prediction.
type Header = Any
type RowPredictions = NDArray[np.void]
type LoggedPrediction = Any


class PendingTable(ArrayTable):
    """Kernels take the views `headers`, `predictions` and `dirty_flags`, whose types are the same for every task."""

    def __init__(self, name: str, has_updates: bool, **options: Unpack[ArrayTableOptions]) -> None:
        """Without `has_updates`, a row holds only first predictions."""
        self.predictions_per_row = 2 * (FIRST_SAMPLE + MAX_SAMPLED_UPDATES if has_updates else 1)
        # The predictions that most rows lack come last, so that a checkpoint omits them.
        predictions_field = ("predictions", (PREDICTION_DTYPE, (2, self.predictions_per_row // 2)), 0)
        super().__init__(name, RowLayout([*_HEADER_FIELDS, predictions_field], omits_trailing_zeros=True), **options)

    @override
    def _set_rows(self, rows: Rows) -> None:
        super()._set_rows(rows)
        self.headers: Headers = rows.getfield(_HEADER_DTYPE)
        self.predictions: Predictions = rows["predictions"]
        self.dirty_flags: DirtyFlags = rows["is_dirty"]


def clear_predictions(header: Header, predictions: RowPredictions) -> None:
    """Remove all `predictions` from the row with `header`."""
    header["updates_to_skip"] = 0
    header["stride_exponent"] = 0
    header["sample_count"] = 0
    header["timer_update_count"] = 0
    for index in range(predictions.shape[1]):
        predictions[ACTIVE, index]["model_code_0"] = 0
        predictions[SHADOW, index]["model_code_0"] = 0


def sample_latest_update(header: Header, predictions: RowPredictions) -> None:
    """Add the update that was just stored at `LATEST` in `predictions` to their sample, if the stride selects it."""
    if header["updates_to_skip"] > 0:
        header["updates_to_skip"] -= 1
        return
    stride = 1 << header["stride_exponent"]
    header["updates_to_skip"] = stride - 1
    # The sample becomes every `step`th of its updates and the latest one, from the number `source` on.
    latest_number = np.int64(header["sample_count"])
    source = latest_number
    sample_count = latest_number
    step = 1
    if latest_number == MAX_SAMPLED_UPDATES:
        # The timestamp's parity chooses the half to keep, so that no position is favored.
        source = _compute_parity(predictions[ACTIVE, LATEST]["ts"])
        sample_count = np.int64(0)
        step = 2
        header["stride_exponent"] += 1
        if (latest_number - source) % 2 == 0:
            header["updates_to_skip"] += stride
    while source <= latest_number:
        source_index = LATEST if source == latest_number else FIRST_SAMPLE + source
        predictions[ACTIVE, FIRST_SAMPLE + sample_count] = predictions[ACTIVE, source_index]
        predictions[SHADOW, FIRST_SAMPLE + sample_count] = predictions[SHADOW, source_index]
        sample_count += 1
        source += step
    header["sample_count"] = sample_count


def sample_timer_update(header: Header, ts: int) -> bool:
    """Count a timer update at `ts`, and return whether it replaces the row's sample. Each is equally likely to stay."""
    header["timer_update_count"] += 1
    is_sampled: bool = ((ts // 1000 % _HASH_MODULUS) ** 2 % _HASH_MODULUS) % header["timer_update_count"] == 0
    return is_sampled


def get_sample_weight(header: Header, index: int) -> int:
    """Return how many predictions the one at `index` represents, in the row with `header`."""
    if index == TIMER_SAMPLE:
        return int(header["timer_update_count"])
    if index == LATEST or index >= FIRST_SAMPLE + header["sample_count"]:
        return 0
    return 1 if index == FIRST else 1 << int(header["stride_exponent"])


def _compute_parity(value: int) -> np.int64:
    """Return 1 if the non-negative `value` has an odd number of set bits, else 0."""
    parity = np.int64(0)
    while value > 0:
        parity ^= 1
        value &= value - 1
    return parity
