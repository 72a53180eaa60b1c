"""Decorators that declare kernels, and their compiler flags."""

import functools
import importlib
import itertools
import logging
import pkgutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.extending import is_jitted, register_jitable

from fastseg.errors import ExecutionError
from fastseg.kernels.cache import open_cached_dispatcher

_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_compile_lock = threading.RLock()


def make_readonly_type(dtype: Any, ndim: int = 1) -> types.Array:
    """Return the type of a C-ordered input array. Writable arrays also match it."""
    return types.Array(dtype, ndim, "C", readonly=True)


def make_writable_type(dtype: Any, ndim: int = 1) -> types.Array:
    """Return the type of a C-ordered output array."""
    return types.Array(dtype, ndim, "C")


def kernel_helper(function: Callable[..., Any], **flags: Any) -> Callable[..., Any]:
    """Declare a function that only kernels call. It is compiled into each of them."""
    return register_jitable(**_FLAGS | flags)(function)


def inline_helper(function: Callable[..., Any], **flags: Any) -> Callable[..., Any]:
    """Declare a kernel helper that allocates no arrays and is always inlined."""
    return kernel_helper(function, forceinline=True, **flags)


def wrapper_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a short helper that calls long ones, which would otherwise be compiled again."""
    return numba.njit(inline="always")(function)


def kernel(*signature: Any, **flags: Any) -> Callable[[Callable[..., Any]], "Kernel"]:
    """Declare a function that Python calls, with its argument types. It compiles on first use."""
    return lambda function: Kernel(function, signature, flags)


def kernel_factory(
    *dtype_names: Sequence[str],
) -> Callable[[Callable[..., "Kernel"]], Callable[..., "Kernel"]]:
    """Declare a function from dtypes to a kernel, with the dtypes that each argument takes."""

    def decorate(function: Callable[..., Kernel]) -> Callable[..., Kernel]:
        factory: Any = functools.cache(function)
        factory.dtype_variants = list(itertools.product(*dtype_names))
        return factory

    return decorate


class Kernel:
    """A function compiled for one signature, without the GIL, and cached on disk."""

    def __init__(
        self, function: Callable[..., Any], signature: tuple[Any, ...], flags: dict[str, Any]
    ) -> None:
        self.function = function
        self.signature = signature
        self._decorate = functools.partial(numba.njit, **_FLAGS | flags)
        self._dispatcher: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._dispatcher or self.load_dispatcher())(*arguments)

    def load_dispatcher(self) -> Callable[..., Any]:
        """Load the machine code from the cache, or compile it."""
        with _compile_lock:
            if self._dispatcher is None:
                if not is_jitted(self._decorate(self.function)):
                    raise ExecutionError(
                        "fastseg's kernels run only as compiled code. Unset NUMBA_DISABLE_JIT."
                    )
                with (
                    open_cached_dispatcher(self.function, self.signature, self._decorate) as jitted,
                    event.install_listener("numba:compile", _CompileListener()),
                ):
                    try:
                        _compile_signature(jitted, self.signature)
                    except OSError:
                        if not jitted.signatures:  # otherwise only saving failed
                            raise
                jitted.disable_compile()
                self._dispatcher = jitted
        return self._dispatcher


def _compile_signature(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    dispatcher.compile(signature)


# CPython maps and unmaps memory whenever a call crosses the end of its 16 kB block of frames, which
# takes a seventh of the compile time. After this large frame, Numba's frames share one block.
_compile_signature.__code__ = _compile_signature.__code__.replace(co_stacksize=1 << 16)


def list_kernels() -> list[Kernel]:
    """Return each kernel of this package, including each dtype variant of a kernel factory."""
    kernels = []
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], "fastseg.kernels."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Kernel):
                kernels.append(value)
            for dtype_names in getattr(value, "dtype_variants", ()):
                kernels.append(value(*map(np.dtype, dtype_names)))
    return list(dict.fromkeys(kernels))


def compile_all_kernels() -> int:
    """Compile each kernel into the cache, unless it is cached already, and return their count."""
    return len([each.load_dispatcher() for each in list_kernels()])


class _CompileListener(event.Listener):
    def on_start(self, event: Any) -> None:
        _log_compilation()

    def on_end(self, event: Any) -> None:
        pass


@functools.cache
def _log_compilation() -> None:
    message = "Compiling fastseg's kernels. Each is compiled once per installation."
    logging.getLogger("fastseg").warning(message)
