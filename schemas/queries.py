"""The query API's responses, limits and errors, and the queries that a worker's engine runs."""

from http import HTTPStatus
from typing import Annotated

from msgspec import Meta, Struct

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import Id, OrderEvent, RideEvent, TimestampMs

ORDER_QUOTE_PATH = "/v1/quotes/order"
TRIP_QUOTE_PATH = "/v1/quotes/trip"
EXPLANATION_PATH = "/v1/explanations"
FEATURES_PATH = "/v1/features"
# A request with this header is refused by the worker of another prefix, which may have taken the port.
PREFIX_HEADER = "curbcast-prefix"

MAX_BODY_BYTES = 64 * 1024
MAX_CANDIDATES = 200
# The unfinished orders of the candidates that one worker owns. Each is scored up to four times.
MAX_CANDIDATE_ORDERS = 4000
MAX_QUEUED_QUERIES = 64

CandidateIds = Annotated[list[Id], Meta(min_length=1, max_length=MAX_CANDIDATES)]
CandidateCount = Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)]
type FeatureValues = dict[str, float | str | None]


class QuotedEta(Struct, frozen=True, gc=False):
    """Seconds from the query's `ts`, with an 80% interval. `late_probability` is null without a deadline."""

    eta_s: float
    low_s: float
    high_s: float
    late_probability: float | None
    model: str


class OrderQuote(Struct, frozen=True, gc=False):
    """The promises that assigning the order to this courier would give, and the total delay to their other orders."""

    courier_id: str
    pickup: QuotedEta
    delivery: QuotedEta | None
    added_delay_s: float


class OrderQuotes(Struct, frozen=True):
    """Soonest pickup first."""

    quotes: list[OrderQuote]


class Contribution(Struct, frozen=True, gc=False):
    """The seconds that one group of inputs adds to the ETA."""

    group: str
    seconds: float


class Explanation(Struct, frozen=True):
    """An order's ETA at `ts`, and its inputs. The contributions add up to `eta_s` less `base_s`."""

    eta_s: float
    features: FeatureValues
    contributions: list[Contribution]
    base_s: float
    ts: int
    model: str


class QueryError(CurbcastError):
    """A query was refused or could not be answered. `status` is the HTTP status; retry after a 429 or a 503."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def build_invalid_query_error(detail: str) -> QueryError:
    return QueryError(HTTPStatus.UNPROCESSABLE_CONTENT, detail)


def build_unavailable_error(detail: str) -> QueryError:
    return QueryError(HTTPStatus.SERVICE_UNAVAILABLE, detail)


class OrderQuoteQuery(Struct, frozen=True, tag=True):
    """Quote `assignment`, whose ids are placeholders, for `courier_ids` or else for the `nearest` couriers."""

    assignment: OrderEvent
    courier_ids: CandidateIds | None = None
    nearest: CandidateCount | None = None


class TripQuoteQuery(Struct, frozen=True, tag=True):
    """Quote `request`, whose id is a placeholder."""

    request: RideEvent


class ExplanationQuery(Struct, frozen=True, tag=True):
    order_id: Id
    task_name: Id
    ts: TimestampMs


class FeatureQuery(Struct, frozen=True, tag=True):
    view: Id
    key: Id
    ts: TimestampMs


Query = OrderQuoteQuery | TripQuoteQuery | ExplanationQuery | FeatureQuery


class QueryResult(Struct, frozen=True):
    """One worker's part of an answer. The answer is whole once the parts' `owned_shards` cover `required_shards`."""

    owned_shards: frozenset[int]
    required_shards: frozenset[int] = frozenset()
    # For an order quote: those of this worker's couriers, each with the courier's distance to the pickup in meters.
    quotes: list[tuple[float, OrderQuote]] = []
    # For any other query: the JSON response, unless another worker has it.
    body: bytes | None = None
