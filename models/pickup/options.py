"""What `curbcast train pickup-eta` can be asked for."""

from typing import Annotated

from msgspec import Meta, Struct

VARIANTS = {
    "blend": "small networks on all inputs, with boosted trees beside them for promises",
    "network": "the same networks alone",
    "mstn4pat": "MSTN4PAT, on the paper's inputs",
    "no-order-task": "MSTN4PAT without the side task on the order of pickups",
    "no-side-tasks": "MSTN4PAT without either side task",
    "mlp-head": "MSTN4PAT with an MLP for Wide & Deep",
    "mstn4pat-rich": "MSTN4PAT, with all inputs for the target order",
}


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    epochs: Annotated[int, Meta(description="the most epochs that a network trains for", ge=1, le=1000)] = 60
    width: Annotated[
        int, Meta(description="MSTN4PAT's width, a multiple of its 8 heads", ge=8, le=512, multiple_of=8)
    ] = 128
    blocks: Annotated[int, Meta(description="MSTN4PAT's self-attention blocks", ge=1, le=12)] = 3
