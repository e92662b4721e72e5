"""From slide files to bags. Names load on first use, since the encoders' libraries take seconds to import."""

from typing import TYPE_CHECKING

from w2t_hf.lazy import lazy_names

if TYPE_CHECKING:
    from w2t_hf.slides.cohort import embed_slides
    from w2t_hf.slides.embedding import open_bag
    from w2t_hf.slides.inputs import find_inputs, find_slides
    from w2t_hf.slides.reader import Slide

__all__ = ["Slide", "embed_slides", "find_inputs", "find_slides", "open_bag"]
__getattr__ = lazy_names(
    __name__,
    {
        "Slide": "reader",
        "embed_slides": "cohort",
        "find_inputs": "inputs",
        "find_slides": "inputs",
        "open_bag": "embedding",
    },
)
