"""The variants of the parking model, and its options for `curbcast train`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FAMILY_NAMES = ("vicinity", "deviation", "distance", "circling", "monotonicity", "dispersion", "busyness")

DEFAULT_VARIANT = "nearby"
# The variants that read the means of weighted observations. The others read the paper's bucket statistics.
WINDOW_MEAN_VARIANTS = {
    DEFAULT_VARIANT: "logistic regression on observations weighted by distance, time of day and age",
    "regression": "the paper's single-layer multiclass regression, on the default's inputs",
    "network": "the paper's 20-10 ReLU network with AdaGrad, on the default's inputs",
}
VARIANTS = {
    **WINDOW_MEAN_VARIANTS,
    "regression-published": "the regression on the paper's bucket statistics",
    "network-published": "the network on the paper's bucket statistics",
    **{f"only-{family}": f"regression-published on the {family} family alone" for family in FAMILY_NAMES},
    **{f"no-{family}": f"regression-published without the {family} family" for family in FAMILY_NAMES},
}


class Options(Struct, frozen=True, kw_only=True):
    """The training options. `model.json` stores them by name."""

    rewards: Annotated[
        str, Meta(description="the rewards of easy, medium and limited, each for the labels easy and limited")
    ] = "1,-3,0,0,-3,1"
    wrong_reports: Annotated[float, Meta(description="the assumed share of wrong reports", ge=0, le=0.45)] = 0.15
    labels: Annotated[
        Literal["auto", "reports", "extra-time"], Meta(description="reports, extra-time, or auto: reports if enough")
    ] = "auto"
    extra_limit_s: Annotated[
        float, Meta(description="without reports, more extra seconds than this mean limited", gt=0, le=3600)
    ] = 90.0
