"""Converts quotes to the query API's type."""

from curbcast.features.eta.quotes import EtaQuotes
from curbcast.schemas.queries import QuotedEta


def list_quoted_etas(quotes: EtaQuotes) -> list[QuotedEta]:
    """Return a `QuotedEta` for each request of `quotes`."""
    columns = (*quotes.list_durations(), quotes.list_late_probabilities(), quotes.model_ids)
    return list(map(QuotedEta, *columns, strict=True))
