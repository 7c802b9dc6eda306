"""`LabelledPredictions`: a backtest's ETA predictions with their outcomes, as columns."""

from dataclasses import dataclass, fields
from enum import IntEnum, auto
from typing import Any

from curbcast.models.eta.feature_batch import Array


class Outcome(IntEnum):
    """Why a prediction is scored or not. Each has exactly one."""

    SCORED = auto()
    CANCELLED = auto()
    UNASSIGNED = auto()
    ENDED_BEFORE_THE_PREDICTION = auto()
    # A later outcome arrived without the predicted one, such as a delivery without a pickup.
    TIME_NOT_REPORTED = auto()
    STILL_OPEN = auto()
    EXPIRED = auto()

    @property
    def description(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True, kw_only=True)
class LabelledPredictions:
    """Columns with one row for each prediction."""

    ts: Array
    # Numbers the orders or trips; a prediction and its updates share one.
    entity_index: Array
    is_update: Array
    # An update that a timer triggered, because the previous ETA had passed.
    is_timer_update: Array
    # Whether the fallback made the prediction.
    is_fallback: Array
    outcome: Array
    # The true duration if the row is scored. Otherwise, the time to its cancellation or to the end of the backtest.
    label_s: Array
    eta_s: Array
    low_s: Array
    high_s: Array
    # The seconds until the deadline. Both are NaN without one.
    deadline_s: Array
    late_probability: Array
    # The estimates of the fallback and the other baselines, by name. NaN is a missing value.
    baselines: dict[str, Array]
    # The features along which the error is plotted, by axis title.
    plot_features: dict[str, Array]

    def __len__(self) -> int:
        return len(self.ts)

    @property
    def is_covered(self) -> Array:
        is_covered: Array = (self.low_s <= self.label_s) & (self.label_s <= self.high_s)
        return is_covered

    def select_rows(self, index: Array) -> LabelledPredictions:
        def select_values(column: Any) -> Any:
            return {name: values[index] for name, values in column.items()} if type(column) is dict else column[index]

        return LabelledPredictions(**{field.name: select_values(getattr(self, field.name)) for field in fields(self)})

    def compute_kind_masks(self) -> dict[str, Array]:
        """Return the row mask of each kind of prediction that occurs, by its name in the report."""
        masks = {
            "first ETAs": ~self.is_update,
            "updates": self.is_update & ~self.is_timer_update,
            "timer updates": self.is_timer_update,
        }
        return {name: mask for name, mask in masks.items() if mask.any()}
