"""Real-time features and predictions for delivery and ride fleets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from curbcast.notebook import backtest, build_training_rows, train

__all__ = ["backtest", "build_training_rows", "train"]


def __getattr__(name: str) -> object:
    """Import the functions on first use, since every command and worker imports this package."""
    if name in __all__:
        return getattr(import_module("curbcast.notebook"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
