"""Assign an order to the courier for whom it adds the least waiting time, by quotes for the nearest couriers.

python examples/dispatch_by_quotes.py order-1 41.881 -87.752 41.89 -87.74
"""

import sys
import time

from curbcast.client import Client, OrderEvent, OrderQuote, QueryError

CANDIDATE_COUNT = 10
MAX_ATTEMPTS = 10
RETRY_DELAY_S = 0.5
RETRIED_STATUSES = (429, 503)


def compute_cost_s(quote: OrderQuote) -> float:
    """Return the time until the order is finished, plus the delay to the courier's other orders."""
    return (quote.delivery or quote.pickup).eta_s + quote.added_delay_s


def fetch_quotes(client: Client, fields: dict) -> list[OrderQuote]:
    """Return the quotes for an order with `fields`. Retry while the workers are busy or rebalancing."""
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return client.quote_order(**fields, nearest=CANDIDATE_COUNT)
        except QueryError as error:
            if error.status not in RETRIED_STATUSES:
                raise
            time.sleep(RETRY_DELAY_S)
    return client.quote_order(**fields, nearest=CANDIDATE_COUNT)


def dispatch_order(client: Client, order_id: str, **fields: object) -> OrderQuote | None:
    """Publish the cheapest assignment of `order_id`, and return its quote, or None if no courier is active.

    `fields` are those of an `assigned` event. A quote reserves nothing, so dispatch one area's orders in turn.
    """
    quote = min(fetch_quotes(client, fields), key=compute_cost_s, default=None)
    if quote:
        client.publish(OrderEvent("assigned", order_id, int(time.time() * 1000), quote.courier_id, **fields))
    return quote


def main(order_id: str, *coordinates: str) -> None:
    fields = dict(zip(("lat", "lng", "dropoff_lat", "dropoff_lng"), map(float, coordinates), strict=False))
    with Client() as client:
        quote = dispatch_order(client, order_id, **fields)
    if quote is None:
        sys.exit("no courier has a recent position")
    print(f"{order_id} goes to {quote.courier_id}: pickup in {quote.pickup.eta_s:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
