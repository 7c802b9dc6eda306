"""The feature set of `delivery-eta`: that of the pickup, and the modules in `delivery_providers`."""

from curbcast.features.eta import delivery_providers, pickup_features
from curbcast.features.eta.feature_set import FeatureSet
from curbcast.features.eta.order_columns import OrderColumns
from curbcast.features.eta.pickup_providers import cross_model
from curbcast.features.fleet.rows import Order

# The pickup's cross-model features are captured only while a pickup model reads them.
_PICKUP_PROVIDERS = [
    provider for provider in pickup_features.FEATURE_SET.providers if provider not in cross_model.PROVIDERS
]

FEATURE_SET = FeatureSet[Order, OrderColumns](
    delivery_providers,
    first_modules=(),
    inherited_providers=_PICKUP_PROVIDERS,
    inherited_module_names=pickup_features.FEATURE_SET.module_names,
)
FEATURE_NAMES = FEATURE_SET.layout.names
FEATURE_INDEX = FEATURE_SET.layout.index

# What is captured at an assignment, besides the pickup's features.
CAPTURED_PROVIDERS = [provider for provider in FEATURE_SET.captured_providers if provider not in _PICKUP_PROVIDERS]
CAPTURED_NAMES = tuple(name for provider in CAPTURED_PROVIDERS for name in provider.feature_names)
