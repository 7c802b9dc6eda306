"""The variants and options of `curbcast train delivery-eta`."""

from curbcast.models.order_eta.options import VARIANTS, Options

__all__ = ["VARIANTS", "Options"]
