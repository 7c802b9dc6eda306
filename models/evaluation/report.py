"""A task's section of the backtest report, as plain data."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from msgspec import Struct

from curbcast.schemas.predictions import Prediction

# By row name, then by metric name. None or NaN is a metric that does not apply.
type MetricsTable = dict[str, dict[str, float | None]]


class Plot(Struct):
    """Each of `series` has a value or None for each label in `x`. `goal` draws a horizontal line."""

    title: str
    x_title: str
    y_title: str
    x: list[str]
    series: dict[str, list[float | None]]
    style: Literal["lines", "bars"] = "lines"
    goal: float | None = None


class Comparison(Struct):
    """The scores of the model and a baseline on the same `n` rows. A positive `gain` means that the model is better."""

    n: int
    model: float
    baseline: float
    gain: float


class Verdict(Struct):
    """How the model compares with its best baseline, by `measure`."""

    measure: str
    unit: str
    higher_is_better: bool
    baseline_name: str
    overall: Comparison
    # Half the width of the 95% confidence interval of the overall gain, or None if there are too few rows.
    margin: float | None = None
    # The subset of the rows with the lowest gain, and its description.
    weakest: Comparison | None = None
    weakest_group: str | None = None


class ReportSection(Struct):
    """`tables` is keyed by title."""

    tables: dict[str, MetricsTable] = {}
    plots: list[Plot] = []
    notes: list[str] = []
    verdict: Verdict | None = None


class BacktestEvaluator(ABC):
    @abstractmethod
    def observe_batch(self, events: list[Any], predictions: list[Prediction]) -> None:
        """Receive one batch's `events` and the `predictions` made for them, including those of the warm-up."""

    @abstractmethod
    def build_report_section(self) -> ReportSection:
        """Return the section after the last batch. There may have been no prediction, or no label."""
