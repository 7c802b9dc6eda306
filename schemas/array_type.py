"""`ArrayType`: the annotation from which a kernel's signature is derived."""

from dataclasses import dataclass

from numpy.typing import DTypeLike


@dataclass(frozen=True)
class ArrayType:
    """The type of a kernel's array parameter, as metadata of `Annotated`. The array must be C-contiguous by default."""

    dtype: DTypeLike
    ndim: int = 1
    # A read-only parameter also accepts a writable array, and a strided one a contiguous array.
    is_read_only: bool = False
    is_strided: bool = False
