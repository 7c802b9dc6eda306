"""The part of an ETA report about `late_probability`: its Brier score and its reliability curve."""

import numpy as np

from curbcast.models.eta.labelled_predictions import LabelledPredictions
from curbcast.models.evaluation.report import MetricsTable, Plot, ReportSection

_BIN_COUNT = 10
_MIN_ROWS_PER_POINT = 10


def add_late_probability_metrics(section: ReportSection, rows: LabelledPredictions) -> None:
    """Add the calibration of the scored `rows` to `section`, except for those whose deadline had passed."""
    rows = rows.select_rows(rows.deadline_s > 0)
    if not len(rows):
        return
    is_late = rows.label_s > rows.deadline_s
    probabilities = rows.late_probability.astype(np.float64)
    bins = np.minimum((probabilities * _BIN_COUNT).round(6).astype(int), _BIN_COUNT - 1)
    bin_names = [f"{100 * index // _BIN_COUNT}-{100 * (index + 1) // _BIN_COUNT}" for index in range(_BIN_COUNT)]
    scores: MetricsTable = {}
    series: dict[str, list[float | None]] = {}
    for kind, mask in rows.compute_kind_masks().items():
        counts = np.bincount(bins[mask], minlength=_BIN_COUNT)
        late_counts = np.bincount(bins[mask], is_late[mask], _BIN_COUNT)
        expected_counts = np.bincount(bins[mask], probabilities[mask], _BIN_COUNT)
        scores[kind] = {
            "n": int(counts.sum()),
            "Brier": float(np.square(probabilities[mask] - is_late[mask]).mean()),
            "base rate's Brier": float(is_late[mask].var()),
            "predicted late %": 100 * float(probabilities[mask].mean()),
            "late %": 100 * float(is_late[mask].mean()),
            "calibration error %": 100 * float(np.abs(late_counts - expected_counts).sum() / counts.sum()),
        }
        series[kind] = [
            100 * late_count / count if count >= _MIN_ROWS_PER_POINT else None
            for late_count, count in zip(late_counts.tolist(), counts.tolist(), strict=True)
        ]
    series["perfect calibration"] = [
        100 * float(values.mean() if len(values := probabilities[bins == index]) else (index + 0.5) / _BIN_COUNT)
        for index in range(_BIN_COUNT)
    ]
    section.tables["Late probability, while the deadline is ahead"] = scores
    section.plots.append(
        Plot(
            title="Reliability of the late probability",
            x_title="late probability (%)",
            y_title="late (%)",
            x=bin_names,
            series=series,
        )
    )
