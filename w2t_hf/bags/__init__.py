"""Bags of patch features: W2T's own file and those of other tools."""

from w2t_hf.bags.bag import Bag, Provenance
from w2t_hf.bags.encoder_table import canonical_encoder, encoder_terms
from w2t_hf.bags.finding import find_bags, is_bag, slide_id
from w2t_hf.bags.loading import load_bag, pool_bags, save_bag

__all__ = [
    "Bag",
    "Provenance",
    "canonical_encoder",
    "encoder_terms",
    "find_bags",
    "is_bag",
    "load_bag",
    "pool_bags",
    "save_bag",
    "slide_id",
]
