"""Exact, fast scoring of CT and MRI segmentation cohorts."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi load on first use, so that `import fastseg` imports no heavy library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
