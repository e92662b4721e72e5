"""From slide files to bags. Names load on first use, since the encoders' libraries take seconds to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from w2t_hf.bags import encoder_terms
    from w2t_hf.slides.cohort import embed_slides
    from w2t_hf.slides.embedding import open_bag
    from w2t_hf.slides.inputs import find_inputs, find_slides
    from w2t_hf.slides.reader import Slide

__all__ = ["Slide", "embed_slides", "encoder_terms", "find_inputs", "find_slides", "open_bag"]
_MODULES = {
    "Slide": "slides.reader",
    "embed_slides": "slides.cohort",
    "encoder_terms": "bags",
    "find_inputs": "slides.inputs",
    "find_slides": "slides.inputs",
    "open_bag": "slides.embedding",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"w2t_hf.{_MODULES[name]}"), name)
