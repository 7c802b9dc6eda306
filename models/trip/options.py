"""The variants and options of `curbcast train trip-eta`."""

from typing import Annotated

from msgspec import Meta, Struct

PUBLISHED_VARIANT = "deepreta-published"
VARIANTS = {
    "blend": "an ensemble of small networks on Fourier features of the coordinates, blended with boosted trees",
    "networks": "the same networks alone",
    "deepreta": "DeeprETA, with tables sized by the data and a multiplicative correction",
    PUBLISHED_VARIANT: "DeeprETA as published",
    "deepreta-exact-cells": "deepreta with an embedding for each geohash instead of feature hashing",
    "deepreta-no-calibration": "deepreta without the bias for each request type",
}


class Options(Struct, frozen=True, kw_only=True):
    huber_delta: Annotated[
        float, Meta(description="seconds of error up to which the loss is squared, not absolute", gt=0, le=86_400)
    ] = 45.0
    huber_omega: Annotated[
        float, Meta(description="weight of ETAs that are too high; too low ones get 1 minus this", gt=0, lt=1)
    ] = 0.5
