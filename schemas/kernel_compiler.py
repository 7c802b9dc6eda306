"""Loads a kernel's machine code from the cache, or compiles it with numba."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numba
from numba.core.registry import cpu_target

from curbcast.schemas.kernel_cache import OPTIONS, KernelCache, get_parameter_types

# A process takes about as long to start as this many kernels take to compile.
_MIN_KERNELS_PER_PROCESS = 3
# Each takes about 250 MB.
_MAX_PROCESSES = 4
# Receives the names of modules.
_COMPILER_SCRIPT = """
import gc, importlib, os, sys
from curbcast.schemas.kernels import compile_kernels
gc.disable()
for module_name in sys.argv[1:]:
    importlib.import_module(module_name)
compile_kernels(should_wait=False)
os._exit(0)
"""


def load_cached_kernel[R](function: Callable[..., R]) -> Callable[..., R] | None:
    """Return the entry point of the machine code of `function`, or None if it is not in the cache.

    numba's dispatcher is not used, since its lookup of the arguments' types takes several times as long as the call.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # A debugger or a coverage run needs this.
        return function
    result = KernelCache(function).load_overload(get_parameter_types(function), cpu_target.target_context)
    return result.entry_point if result else None


def compile_kernel[R](function: Callable[..., R], should_wait: bool) -> Callable[..., R] | None:
    """Like `load_cached_kernel`, but compile `function` for the types of its annotations if it is not in the cache.

    If another process is compiling it, wait for the result, or return None unless `should_wait`.
    """
    if entry_point := load_cached_kernel(function):
        return entry_point
    kernel_cache = KernelCache(function)
    with kernel_cache.lock_entry(should_wait) as is_available:
        if not is_available:
            return None
        return load_cached_kernel(function) or _compile_function(function, kernel_cache)


def fill_cache(functions: Sequence[Callable[..., object]]) -> None:
    """Compile the kernels `functions` in parallel child processes, if they are many and the cache is writable.

    The caller then never holds the compiler's memory. It must compile what is still missing, and so gets any error.
    """
    process_count = min(len(functions) // _MIN_KERNELS_PER_PROCESS, os.process_cpu_count() or 1, _MAX_PROCESSES)
    if not process_count or not KernelCache(functions[0]).is_writable():
        return
    module_names = dict.fromkeys(function.__module__ for function in functions if function.__module__ != "__main__")
    command = [sys.executable, "-P", "-c", _COMPILER_SCRIPT, *module_names]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as resources:
        processes = []
        for _ in range(process_count):
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
            processes.append(resources.enter_context(process))
            resources.callback(process.kill)
        for process in processes:
            process.wait()


def _compile_function[R](function: Callable[..., R], kernel_cache: KernelCache) -> Callable[..., R]:
    from curbcast.schemas.kernel_codegen import use_kernel_codegen

    dispatcher: Any = numba.njit(**OPTIONS)(function)
    dispatcher._cache = kernel_cache
    with use_kernel_codegen(dispatcher.targetctx):
        entry_point: Callable[..., R] = dispatcher.compile(get_parameter_types(function))
    return entry_point
