"""Declares kernels: loops over numpy arrays that numba compiles. numba is imported when the first one is loaded."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.schemas.array_type import ArrayType as ArrayType

type BoolArray = Annotated[NDArray[np.bool_], ArrayType(np.bool_)]
type Int32Array = Annotated[NDArray[np.int32], ArrayType(np.int32)]
type Int64Array = Annotated[NDArray[np.int64], ArrayType(np.int64)]
type Float64Array = Annotated[NDArray[np.float64], ArrayType(np.float64)]
type Float32Matrix = Annotated[NDArray[np.float32], ArrayType(np.float32, ndim=2)]
type ReadOnlyFloat32Matrix = Annotated[NDArray[np.float32], ArrayType(np.float32, ndim=2, is_read_only=True)]
type Float64Matrix = Annotated[NDArray[np.float64], ArrayType(np.float64, ndim=2)]


class Kernel[**P, R]:
    """A function that is compiled for the one signature that its annotations give. Other types raise `TypeError`."""

    # The slot holds the machine code's entry point, which saves a Python frame on every call.
    __slots__ = ("__call__", "function")
    __call__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function
        self.__call__ = self._load_and_call

    def set_entry_point(self, entry_point: Callable[..., R] | None) -> None:
        """Make calls go to `entry_point`, the kernel's machine code, unless it is None."""
        if entry_point:
            self.__call__ = entry_point
            _unloaded_kernels.pop(self, None)

    def _load_and_call(self, *args: P.args, **kwargs: P.kwargs) -> R:
        from curbcast.schemas.kernel_compiler import compile_kernel

        self.set_entry_point(compile_kernel(self.function, should_wait=True))
        return self(*args, **kwargs)


_unloaded_kernels: dict[Kernel[..., Any], None] = {}


def kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """Declare `function`, whose parameters are `int`, `float`, `bool` or arrays with an `ArrayType`, as a kernel.

    It may call any plain function of this package, by its name, which is then compiled with it. Indexes are checked,
    and a division by zero gives what numpy gives. The global constants that it reads are fixed at compile time.
    It allocates no array, and takes its arguments by position. Of a structured dtype, a call checks only the size.
    """
    declared_kernel = Kernel(function)
    _unloaded_kernels[declared_kernel] = None
    return declared_kernel


def load_kernels() -> None:
    """Load or compile every kernel of the modules that are imported, so that no later call has to."""
    if not _unloaded_kernels:
        return
    from curbcast.schemas.kernel_compiler import fill_cache, load_cached_kernel

    for declared_kernel in list(_unloaded_kernels):
        declared_kernel.set_entry_point(load_cached_kernel(declared_kernel.function))
    fill_cache([declared_kernel.function for declared_kernel in _unloaded_kernels])
    compile_kernels(should_wait=True)


def compile_kernels(should_wait: bool) -> None:
    """Like `load_kernels`, in this process. Unless `should_wait`, skip those that another process is compiling."""
    from curbcast.schemas.kernel_compiler import compile_kernel

    for declared_kernel in list(_unloaded_kernels):
        declared_kernel.set_entry_point(compile_kernel(declared_kernel.function, should_wait))
