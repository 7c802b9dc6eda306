"""The registered models. A new model is a package with a `spec` module, and one line here."""

from importlib import import_module
from typing import Any

from curbcast.models.spec import TaskSpec
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import Prediction

_PACKAGES = (
    "curbcast.models.pickup",
    # It must follow the pickup, whose ETAs are the lower bounds of its own.
    "curbcast.models.delivery",
    "curbcast.models.trip",
    "curbcast.models.demand",
    "curbcast.models.parking",
)
_SPECS: list[TaskSpec[Any]] = [import_module(f"{package}.spec").SPEC for package in _PACKAGES]

TASK_SPECS = {spec.name: spec for spec in _SPECS}
SPECS_BY_TOPIC = {spec.topic: spec for spec in _SPECS}
PREDICTION_TOPICS: dict[str, type[Prediction]] = {spec.topic: spec.record_type for spec in _SPECS}


def get_task_spec(name: str) -> TaskSpec[Any]:
    """Return the spec of the model `name`, or raise `CurbcastError` with the registered names."""
    if name not in TASK_SPECS:
        raise CurbcastError(f"{name!r} is not a model; there are {', '.join(TASK_SPECS)}")
    return TASK_SPECS[name]
