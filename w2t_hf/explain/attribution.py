"""Each patch's part in a score: the score's slope, times how the patch differs from the slide's average patch.

That estimates what the score would lose if the patch were ordinary tissue of the same slide.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from w2t_hf.bags import Bag
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models.embedding_captioner import Embedder
from w2t_hf.models.modeling_w2t import EncodedSlides
from w2t_hf.models.rare_patches import Spotter
from w2t_hf.models.readout import Readout, summarise

Score = Callable[[Any], Tensor]
PROBES, SHARES_OF_THE_WAY = 16, (0.125, 0.375, 0.625, 0.875)
# These measure patches against their slide's spread, so they have no slope on a slide of one patch.
_READERS_OF_SPREAD = (Embedder, Readout, Spotter)


def attribute(checkpoint: Checkpoint, bag: Bag, score: Score) -> Tensor:
    """One value a patch. `score` takes the encoded slide."""
    model, slides = checkpoint.model, checkpoint.encode([bag])
    with torch.inference_mode(False), torch.enable_grad():
        features = _leaf(bag.features.float().to(model.device))
        if not model.config.without_slides and _reads_findings_alone(slides, score):
            slides = replace(slides, findings=model.readout(summarise(features)[None]))
        else:
            slides = model.encode_slides(features, torch.tensor([len(features)]))
        (gradient,) = _gradients(score(slides), [features])
        if gradient is None:
            return torch.zeros(len(features))
        features = features.detach()
        mean = features.mean(0)
        if not any(isinstance(part, _READERS_OF_SPREAD) for part in model.modules()):
            # A network that is already sure has little slope left at the patches that convinced it.
            gradient.lerp_(_usual_slope(model, score, features, mean) / len(features), 0.5)
    # In pieces, so that a large bag is not copied.
    pieces = zip(features.split(1024), gradient.split(1024), strict=True)
    return torch.cat([(piece - mean).mul_(slope).sum(1) for piece, slope in pieces]).cpu()


def _usual_slope(model: Any, score: Score, features: Tensor, mean: Tensor) -> Tensor:
    """The mean gradient on slides of one patch, taken part of the way from the average to typical and odd patches."""
    by_oddness = torch.cat([(piece - mean).norm(dim=1) for piece in features.split(1024)]).argsort()
    ends = features[by_oddness[torch.linspace(0, len(features) - 1, PROBES).long()]]
    slopes: list[Tensor] = []
    for end, share in zip(ends, cycle(SHARES_OF_THE_WAY)):
        probe = _leaf(mean.lerp(end, share)[None])
        slopes += torch.autograd.grad(score(model.encode_slides(probe, torch.tensor([1]))), probe)
    return torch.cat(slopes).mean(0)


def _reads_findings_alone(slides: Any, score: Score) -> bool:
    """Most answers of a model with a readout owe nothing to the decoder, and then the encoder need not run again."""
    if not isinstance(slides, EncodedSlides) or slides.findings is None:
        return False
    memory = [[(_leaf(keys), _leaf(values))] for ((keys, values),) in slides.memory]
    spots = None if slides.spots is None else _leaf(slides.spots)
    read_by_decoder = [part for (pair,) in memory for part in pair] + ([] if spots is None else [spots])
    gradients = _gradients(score(replace(slides, memory=memory, spots=spots)), read_by_decoder)
    return not any(gradient is not None and gradient.count_nonzero() for gradient in gradients)


def _gradients(value: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    return torch.autograd.grad(value, inputs, allow_unused=True) if value.requires_grad else [None] * len(inputs)


def _leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()
