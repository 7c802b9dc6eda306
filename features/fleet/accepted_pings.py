"""The columns in which ping listeners receive the accepted pings of the owned couriers."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.schemas.kernels import ArrayType

# A missing `speed_mps` or `accuracy_m` is NaN. `slot` and `shard` are those of the courier's position.
# `row_index` indexes `ProcessingContext.current_pings`, which has the extra fields.
ACCEPTED_PING_DTYPE = np.dtype(
    [
        ("ts", "<i8"),
        ("lat", "<f8"),
        ("lng", "<f8"),
        ("speed_mps", "<f8"),
        ("accuracy_m", "<f8"),
        ("row_index", "<i8"),
        ("slot", "<i4"),
        ("shard", "<i4"),
    ]
)

type AcceptedPings = Annotated[NDArray[np.void], ArrayType(ACCEPTED_PING_DTYPE)]
