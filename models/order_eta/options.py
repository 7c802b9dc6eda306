"""The variants and options of `curbcast train` for an order's ETAs."""

from typing import Annotated

from msgspec import Meta, Struct

VARIANTS = {
    "blend": "an ensemble of small networks on all features, blended with boosted trees for promises",
    "network": "the same networks alone",
    "mstn4pat": "MSTN4PAT, on the paper's features and the fallback's",
    "mstn4pat-published": "MSTN4PAT with the paper's features and training",
    "no-order-task": "mstn4pat without the auxiliary task on the order of stops",
    "no-side-tasks": "mstn4pat without either auxiliary task",
    "mlp-head": "mstn4pat with an MLP for Wide & Deep",
    "mstn4pat-rich": "mstn4pat, with all features for the target order",
}


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    epochs: Annotated[int, Meta(description="maximum number of training epochs", ge=1, le=1000)] = 60
    width: Annotated[
        int, Meta(description="MSTN4PAT's width, a multiple of its 8 heads", ge=8, le=512, multiple_of=8)
    ] = 128
    blocks: Annotated[int, Meta(description="number of self-attention blocks in MSTN4PAT", ge=1, le=12)] = 3
