"""Ask questions of whole-slide images. Importing this package registers its Auto classes and pipelines."""

from importlib import import_module
from typing import Any

import wrapt

_PUBLIC = {
    "Bag": "bags",
    "Checkpoint": "checkpoint",
    "Explanation": "explain",
    "Provenance": "bags",
    "load_bag": "bags",
    "save_bag": "bags",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


# Model classes take seconds to import, so they register when transformers is loaded, or now if it already is.
wrapt.register_post_import_hook(lambda _: import_module(f"{__name__}.pipelines"), "transformers")
