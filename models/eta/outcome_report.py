"""The part of an ETA report about the predictions that cannot be scored."""

import numpy as np

from curbcast.models.eta.labelled_predictions import LabelledPredictions, Outcome
from curbcast.models.evaluation.report import ReportSection
from curbcast.models.evaluation.survival import SurvivalCurve

# Their true duration exceeds their `label_s`.
_CENSORED_OUTCOMES = (Outcome.CANCELLED, Outcome.STILL_OPEN)
_MIN_CENSORED_FRACTION = 0.05
# Avoids a division by zero for an interval that rounding has closed.
_MIN_WIDTH_S = 0.01


def add_outcome_counts(section: ReportSection, rows: LabelledPredictions) -> None:
    """Add the number of `rows` with each outcome to `section`."""
    masks = rows.compute_kind_masks()
    masks_by_outcome = {outcome.description: rows.outcome == outcome for outcome in Outcome}
    section.tables["Predictions by outcome"] = {
        description: {kind: int((has_outcome & mask).sum()) for kind, mask in masks.items()}
        for description, has_outcome in (masks_by_outcome | {"total": np.ones(len(rows), bool)}).items()
    }
    del masks_by_outcome[Outcome.SCORED.description]
    counts = {description: count for description, mask in masks_by_outcome.items() if (count := int(mask.sum()))}
    if counts:
        reasons = ", ".join(f"{count:,} {description}" for description, count in counts.items())
        section.notes.append(f"{sum(counts.values()):,} of {len(rows):,} predictions have no label: {reasons}.")


def add_censored_coverage(section: ReportSection, rows: LabelledPredictions) -> None:
    """If many of `rows` are censored, add the Kaplan-Meier estimate of their intervals' coverage to `section`."""
    rows = rows.select_rows(np.isin(rows.outcome, (Outcome.SCORED, *_CENSORED_OUTCOMES)))
    is_observed = rows.outcome == Outcome.SCORED
    if not is_observed.any() or (~is_observed).mean() < _MIN_CENSORED_FRACTION:
        return
    # From 0 at `low_s` to 1 at `high_s`.
    positions = (rows.label_s - rows.low_s) / np.maximum(rows.high_s - rows.low_s, _MIN_WIDTH_S)
    table = section.tables["80% ranges, with the unobserved outcomes"] = {}
    for name, indexes in (("observed only", is_observed), ("Kaplan-Meier", slice(None))):
        curve = SurvivalCurve.fit(positions[indexes], is_observed[indexes])
        later_percent = 100 * float(curve.get_probability_above(1))
        sooner_percent = 100 * float(1 - curve.get_probability_above(0, is_inclusive=True))
        table[name] = {
            "n": len(positions[indexes]),
            "coverage %": 100 - later_percent - sooner_percent,
            "ended later %": later_percent,
            "ended sooner %": sooner_percent,
        }
    section.notes.append(
        f"{(~is_observed).mean():.0%} of the first ETAs were cancelled or are still open, which hides slow outcomes."
        f" If they would have ended like the others that lasted as long, the Kaplan-Meier estimate of the coverage"
        f" is {table['Kaplan-Meier']['coverage %']:.1f}%."
    )
