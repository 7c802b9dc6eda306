"""Adapts numba's code generation to kernels. This uses numba's internals, so pyproject.toml pins its minor version.

After a change to the machine code, increment `_CODEGEN_VERSION` in kernel_cache.py.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, override
from unittest.mock import patch

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.boxing import unbox_array
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.pythonapi import NativeValue, _unboxers
from numba.np.numpy_support import as_dtype

_WRAPPER_SYMBOL_PREFIX = "_ZN7cpython"
# From numpy's C API: the fields that follow the object header in `PyArrayObject_fields` and in `PyArray_Descr`.
_ARRAY_FIELDS = {
    "data": cgutils.voidptr_t,
    "ndim": cgutils.int32_t,
    "shape": cgutils.voidptr_t,
    "strides": cgutils.voidptr_t,
    "base": cgutils.voidptr_t,
    "dtype": cgutils.voidptr_t,
    "flags": cgutils.int32_t,
}
_DTYPE_FIELDS = {"scalar_type": cgutils.voidptr_t, "kind": cgutils.int8_t}
_C_CONTIGUOUS_FLAG = 0x1
_WRITEABLE_FLAG = 0x400
# numba's array has five fields, then a length and a stride for each of at most 64 dimensions.
_MAX_NATIVE_ARRAY_WORDS = 5 + 2 * 64


@contextmanager
def use_kernel_codegen(target_context: Any) -> Iterator[None]:
    """Apply the adaptations to what `target_context` compiles in this block. Other users of numba are not affected."""
    with global_compiler_lock, ExitStack() as patches:
        # This compiles numba's runtime, which needs machine code although it has no wrapper.
        target_context.refresh()
        codegen = target_context.codegen()
        patches.enter_context(patch.object(codegen, "_library_class", _KernelLibrary))
        patches.enter_context(patch.object(codegen, "set_env", partial(_set_environment, codegen)))
        patches.enter_context(patch.dict(_unboxers.functions, {numba.types.Array: _unbox_checked_array}))
        yield


class _KernelLibrary(JITCodeLibrary):
    """Optimizes a kernel once, together with the functions that it calls, and emits no machine code for those."""

    _has_wrapper = False

    @override
    def _optimize_functions(self, ll_module: Any) -> None:
        self._has_wrapper |= any(function.name.startswith(_WRAPPER_SYMBOL_PREFIX) for function in ll_module.functions)

    @override
    def _optimize_final_module(self) -> None:
        if not self._has_wrapper:
            return
        # LLVM then drops each function that it has inlined.
        for function in self._final_module.functions:
            if not (function.is_declaration or function.name.startswith(_WRAPPER_SYMBOL_PREFIX)):
                function.linkage = "internal"
        pass_manager, pass_builder = self._codegen._module_pass_manager(opt=2, loop_vectorize=False)
        pass_manager.run(self._final_module, pass_builder)

    @override
    def _finalize_final_module(self) -> None:
        if self._has_wrapper:
            super()._finalize_final_module()
        self._finalized = True

    @override
    def serialize_using_object_code(self) -> Any:
        """A kernel is never linked into another, so the cache gets a stub of the wrapper in place of the bitcode."""
        names = [function.name for function in self._final_module.functions]
        name = next(name for name in names if name.startswith(_WRAPPER_SYMBOL_PREFIX))
        stub = binding.parse_assembly(f'define void @"{name}"() {{ ret void }}')
        return self.name, "object", (self._get_compiled_object(), stub.as_bitcode())


def _set_environment(codegen: Any, name: str, environment: object) -> None:
    """A function without machine code has no variable `name` to receive its `environment`."""
    if codegen._engine.get_global_value_address(name):
        JITCPUCodegen.set_env(codegen, name, environment)


def _unbox_checked_array(array_type: Any, argument: Any, context: Any) -> Any:
    """Emit numba's conversion of `argument`, after the checks that make it safe without numba's dispatcher."""
    builder = context.builder
    native_array = cgutils.alloca_once(builder, context.context.get_value_type(array_type), zfill=True)
    is_error = cgutils.alloca_once_value(builder, cgutils.true_bit)
    scratch_buffer = cgutils.alloca_once(builder, cgutils.intp_t, size=_MAX_NATIVE_ARRAY_WORDS)
    status = context.pyapi.numba_array_adaptor(argument, builder.bitcast(scratch_buffer, cgutils.voidptr_t))
    is_array = cgutils.is_null(builder, status)
    with builder.if_then(is_array, likely=True), builder.if_then(_matches_type(builder, argument, array_type), True):
        result = unbox_array(array_type, argument, context)
        builder.store(result.value, native_array)
        builder.store(result.is_error, is_error)
    with builder.if_then(builder.load(is_error), likely=False):
        context.pyapi.err_set_string("PyExc_TypeError", f"an argument of a kernel is not the expected {array_type}")
    return NativeValue(builder.load(native_array), is_error=builder.load(is_error))


def _matches_type(builder: Any, array: Any, array_type: Any) -> Any:
    """Emit the test that `array` has the dimensions, the flags and the dtype kind of `array_type`."""
    ndim = _load_field(builder, array, _ARRAY_FIELDS, "ndim")
    flags = _load_field(builder, array, _ARRAY_FIELDS, "flags")
    kind = _load_field(builder, _load_field(builder, array, _ARRAY_FIELDS, "dtype"), _DTYPE_FIELDS, "kind")
    required_flags = flags.type(_C_CONTIGUOUS_FLAG * (array_type.layout == "C") + _WRITEABLE_FLAG * array_type.mutable)
    has_ndim = builder.icmp_unsigned("==", ndim, ndim.type(array_type.ndim))
    has_flags = builder.icmp_unsigned("==", builder.and_(flags, required_flags), required_flags)
    has_kind = builder.icmp_unsigned("==", kind, kind.type(ord(as_dtype(array_type.dtype).kind)))
    return builder.and_(has_ndim, builder.and_(has_flags, has_kind))


def _load_field(builder: Any, python_object: Any, fields: dict[str, Any], name: str) -> Any:
    """Emit a load of the field `name` of `python_object`, whose header is followed by `fields`."""
    header_type = ir.ArrayType(cgutils.int8_t, object.__basicsize__)
    pointer = builder.bitcast(python_object, ir.LiteralStructType([header_type, *fields.values()]).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, 1 + list(fields).index(name)))
