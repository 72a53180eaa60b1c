"""Numba loops over arrays and scalars. They check no bounds, so callers validate first.

`kernels.runs` imports that module on first use, so commands that only read tables never load Numba.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import lazy_loader

__getattr__: Callable[[str], Any] = lazy_loader.attach(
    __name__, [module.name for module in pkgutil.iter_modules(__path__)]
)[0]
