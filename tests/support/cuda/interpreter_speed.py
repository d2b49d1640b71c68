"""Removes work that Triton's interpreter repeats, and that changes no value."""

import dataclasses
from types import SimpleNamespace
from typing import Any


def install() -> None:
    from triton.language import core
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    # It works out whether integers overflow, and then drops the answer outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once(interpreter)
    _remember_dtypes(interpreter)
    _remember_types(core)


def _patch_language_once(interpreter: Any) -> None:
    """It patches the whole language again for every call of a device function."""
    patch, patched = interpreter._patch_lang, set()
    scope = SimpleNamespace(restore=lambda: None)

    def patch_once(function: Any) -> Any:
        if function not in patched:
            patch(function)
            patched.add(function)
        return scope

    interpreter._patch_lang = patch_once


def _remember_dtypes(interpreter: Any) -> None:
    convert, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = convert(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype


def _remember_types(core: Any) -> None:
    """Every value builds its type and its shape anew, which costs more than its arithmetic."""
    build_value, values = core.tensor.__init__, {}

    def value(self: Any, handle: Any, type: Any) -> None:
        known = values.get(type.name)
        if known is None:
            build_value(self, handle, type)
            values[type.name] = self.shape, self.numel
        else:
            self.handle, self.type, self.dtype = handle, type, type.scalar
            self.shape, self.numel = known

    build_block, blocks = core.block_type.__init__, {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    core.tensor.__init__, core.block_type.__init__ = value, block
