"""Bounds the cost of analyzing arrivals in a busy city, by thinning them only in the cells that have many."""

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.parking.buckets import ObservationStore
from curbcast.schemas.settings import MINUTE

WINDOW_MS = 5 * MINUTE
MAX_ORDERS_PER_WINDOW = 100
MIN_ARRIVAL_SPACING_MS = MINUTE
_ROW_KEY = "city"


class OrderRate(Struct, array_like=True, frozen=True, gc=False):
    """The city's count of new orders in the newest window that had any, and in the window just before it."""

    window: int
    order_count: int = 0
    previous_order_count: int = 0


class ArrivalSampler:
    """Above `MAX_ORDERS_PER_WINDOW`, selects one arrival for each cell and `MIN_ARRIVAL_SPACING_MS`."""

    def __init__(self, context: ProcessingContext, observation_store: ObservationStore) -> None:
        self._observation_store = observation_store
        self._table = context.tables.create_table("parking-pace", OrderRate)

    def count_order(self, ts: int) -> None:
        """Count an order that was first assigned at `ts`, unless a later window has begun."""
        window = ts // WINDOW_MS
        rate = self._table.get(_ROW_KEY) or OrderRate(window)
        if window > rate.window:
            rate = OrderRate(window, previous_order_count=rate.order_count if window == rate.window + 1 else 0)
        if window == rate.window:
            self._table.put_row(_ROW_KEY, OrderRate(window, rate.order_count + 1, rate.previous_order_count))

    def is_sampled(self, lat: float, lng: float, ts: int) -> bool:
        """Return whether to analyze the arrival at `lat`, `lng` that ended at `ts`."""
        rate = self._table.get(_ROW_KEY)
        if rate is None or max(rate.order_count, rate.previous_order_count) <= MAX_ORDERS_PER_WINDOW:
            return True
        return abs(ts - self._observation_store.get_last_arrival_ms(lat, lng, ts)) >= MIN_ARRIVAL_SPACING_MS
