"""Caches the machine code of a kernel under a hash of everything that it depends on.

numba's own cache key covers only the kernel's file, so it would serve stale code after a change to a function or a
constant in another file. The cache is in the user's directory, so the install can be read-only.
"""

import fcntl
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, TypeAliasType, get_args, override

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserWideCacheLocator
from numba.extending import register_jitable

from curbcast.schemas.array_type import ArrayType
from curbcast.schemas.cache_directory import get_cache_path

# The version of kernel_codegen.py, as part of the key.
_CODEGEN_VERSION = 2
OPTIONS: dict[str, Any] = {"boundscheck": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SCALAR_TYPES = {bool: numba.boolean, int: numba.int64, float: numba.float64}
_HASH_BYTES = 12
_convert_dtype = cache(numba.from_dtype)


@cache
def get_parameter_types(function: Callable[..., object]) -> tuple[object, ...]:
    parameter_types: list[object] = []
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = parameter.annotation
        while isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        array_type = next((argument for argument in get_args(annotation) if isinstance(argument, ArrayType)), None)
        if array_type:
            element_type = _convert_dtype(np.dtype(array_type.dtype))
            layout: Literal["A", "C"] = "A" if array_type.is_strided else "C"
            parameter_types.append(numba.types.Array(element_type, array_type.ndim, layout, array_type.is_read_only))
        elif annotation in _SCALAR_TYPES:
            parameter_types.append(_SCALAR_TYPES[annotation])
        else:
            raise TypeError(f"parameter {name!r} of kernel {function.__name__} is not a number and has no ArrayType")
    return tuple(parameter_types)


@cache
def _hash_function(function: FunctionType) -> str:
    """Hash the code of `function` and the globals that it reads, and let numba compile the functions among them."""
    parts: list[object] = [function.__module__, function.__qualname__, function.__defaults__]
    for code in _iter_code_objects(function.__code__):
        parts += code.co_code, code.co_names, [value for value in code.co_consts if not isinstance(value, CodeType)]
        # The names include those of attributes, which is harmless. Disassembling the code would take 0.1 s in all.
        parts += [_describe_global(function.__globals__.get(name)) for name in code.co_names]
    return hashlib.blake2b(repr(parts).encode(), digest_size=_HASH_BYTES).hexdigest()


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _iter_code_objects(value)


def _describe_global(value: object) -> object:
    """Return what identifies `value` in every process."""
    if isinstance(value, FunctionType):
        _register_helper(value)
        return _hash_function(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, int | float | str | bytes | tuple | np.generic | np.dtype):
        return value
    if isinstance(value, ModuleType) and value not in (math, np):
        raise TypeError(f"a kernel reads the module {value.__name__}: import the names that it needs instead")
    return getattr(value, "__name__", None)


@cache
def _register_helper(function: FunctionType) -> None:
    register_jitable(**OPTIONS)(function)


class _KernelLocator(UserWideCacheLocator):
    def __init__(self, function: FunctionType) -> None:
        signature = repr((_CODEGEN_VERSION, OPTIONS, get_parameter_types(function)))
        self._hash = _hash_function(function) + hashlib.blake2b(signature.encode(), digest_size=4).hexdigest()

    @classmethod
    @override
    def from_function(cls, py_func: FunctionType, py_file: str) -> _KernelLocator:
        return cls(py_func)

    @override
    def get_cache_path(self) -> str:
        return str(get_cache_path("kernels") / f"numba-{numba.__version__}")

    @override
    def get_source_stamp(self) -> str:
        return self._hash

    @override
    def get_disambiguator(self) -> str:
        return self._hash


class _KernelCacheImplementation(CompileResultCacheImpl):
    _locator_classes: Any = (_KernelLocator,)


class KernelCache(FunctionCache):
    """Without a usable cache directory, every process compiles its kernels."""

    _impl_class = _KernelCacheImplementation

    def is_writable(self) -> bool:
        """Return whether the cache's directory exists, or can be created, and accepts files."""
        with suppress(OSError):
            self._impl.locator.ensure_cache_path()
            return True
        return False

    @contextmanager
    def lock_entry(self, should_wait: bool) -> Iterator[bool]:
        """Keep other processes from compiling the same kernel. Yield False if one is, unless `should_wait`."""
        with ExitStack() as resources:
            is_available = True
            try:
                self._impl.locator.ensure_cache_path()
                lock_file = resources.enter_context(open(f"{self.cache_path}/{self._impl.filename_base}.lock", "w"))
                fcntl.flock(lock_file, fcntl.LOCK_EX if should_wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                is_available = not isinstance(error, BlockingIOError)
            yield is_available

    @override
    def load_overload(self, sig: object, target_context: object) -> Any:
        # The inherited method first imports all that a compilation needs, which costs 0.3 s and 50 MB.
        with suppress(OSError):
            return self._load_overload(sig, target_context)
        return None

    @override
    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
