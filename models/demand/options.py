"""The variants and options of `curbcast train od-demand`."""

from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_VARIANT = "surprise"
PUBLISHED_VARIANT = "no-skip"
VARIANTS = {
    DEFAULT_VARIANT: "small networks on the ratio of pair, zone and city demand to its seasonal mean",
    "st-ed-rmgc": "ST-ED-RMGC with skip connections, on the default's inputs, as a correction to the fallback",
    PUBLISHED_VARIANT: "ST-ED-RMGC as published: four lags, and no skip connection",
    "no-lstm": "st-ed-rmgc without its temporal encoder",
    "no-graphs": "st-ed-rmgc without graph convolutions between pairs",
}


class Options(Struct, frozen=True):
    pairs: Annotated[int, Meta(description="number of busiest pairs for the top-pair network", ge=1, le=500)] = 100
