"""`DeliveryState`: the state that only the delivery task adds to that of `OrderEtaOperator`."""

from collections.abc import Iterator
from typing import override

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.delivery_features import CAPTURED_PROVIDERS
from curbcast.features.eta.feature_set import FeatureCapture
from curbcast.features.eta.linear_fallback import LinearFallback
from curbcast.features.listeners import RestoreListener, SeedListener
from curbcast.features.operator import Operator


class DeliveryState(Operator, SeedListener, RestoreListener):
    """Its `fallback` predicts the time from an order's pickup to its delivery."""

    name = "delivery-fallback"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.capture = FeatureCapture(CAPTURED_PROVIDERS, context)
        self.fallback = LinearFallback(context.tables, "delivery-fallback")

    @override
    def on_restore(self) -> None:
        self.fallback.load_coefficients()

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        return self.fallback.export_seeds()

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        self.fallback.apply_seed(key, payload)
