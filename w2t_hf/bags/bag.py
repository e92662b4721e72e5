"""A slide as a bag of patch features, and the record of how it was made."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Provenance:
    """How features were made. `None` means unknown. It is stored as `dataclasses.asdict(provenance)`."""

    encoder: str | None = None
    mpp: float | None = None
    patch_size: int | None = None
    pooling: str | None = None
    normalisation: str | None = None


@dataclass(frozen=True, eq=False)
class Bag:
    """`features` is (N, D). `coords` is (N, 2): each patch's top-left (x, y) in level-0 pixels."""

    features: torch.Tensor
    coords: torch.Tensor | None = None
    slide_id: str | None = None
    slide_size: tuple[int, int] | None = None
    # The side of one patch in level-0 pixels.
    patch_extent: float | None = None
    provenance: Provenance = field(default_factory=Provenance)
