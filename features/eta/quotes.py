"""ETAs with their calibrated prediction intervals, as they are published."""

from dataclasses import dataclass
from math import isnan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.requests import EtaRequests
from curbcast.schemas.kernels import ArrayType

# The numbers are rounded. `late_probability` is NaN without a deadline. `is_fallback` is true for the fallback.
QUOTE_DTYPE = np.dtype(
    [*((name, np.float64) for name in ("eta_s", "low_s", "high_s", "late_probability")), ("is_fallback", np.bool_)]
)

type QuoteRows = Annotated[NDArray[np.void], ArrayType(QUOTE_DTYPE)]


@dataclass(slots=True)
class EtaQuotes:
    """One of `rows`, and one of `model_ids`, for each of `requests`."""

    requests: EtaRequests
    rows: QuoteRows
    # The model that answered the rows that are not `is_fallback`.
    model_id: str
    model_ids: list[str]

    def list_durations(self) -> tuple[list[float], list[float], list[float]]:
        """Return the columns `eta_s`, `low_s` and `high_s` as lists."""
        rows = self.rows
        return rows["eta_s"].tolist(), rows["low_s"].tolist(), rows["high_s"].tolist()

    def list_late_probabilities(self) -> list[float | None]:
        """Return the column `late_probability` as a list, with None for a request without a deadline."""
        return [None if isnan(value) else value for value in self.rows["late_probability"].tolist()]
