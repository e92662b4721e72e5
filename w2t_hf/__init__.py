"""Ask questions of whole-slide images. Importing this package registers its Auto classes and pipelines."""

from importlib import import_module

import wrapt

from w2t_hf.lazy import lazy_names

_PUBLIC = {
    "Bag": "bags",
    "Checkpoint": "checkpoint",
    "Explanation": "explain",
    "Provenance": "bags",
    "load_bag": "bags",
    "save_bag": "bags",
}
__all__ = list(_PUBLIC)
__getattr__ = lazy_names(__name__, _PUBLIC)

# Model classes take seconds to import, so they register when transformers is loaded, or now if it already is.
wrapt.register_post_import_hook(lambda _: import_module(f"{__name__}.pipelines"), "transformers")
