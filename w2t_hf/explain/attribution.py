"""Each patch's part in a score: the gradient, times how the patch differs from the slide's average patch.

To first order, that is what the score would lose if the patch were ordinary tissue of the same slide.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from w2t_hf.bags import Bag
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models.modeling_w2t import EncodedSlides
from w2t_hf.models.readout import summarise

Score = Callable[[Any], Tensor]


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
    # In pieces, so that a large bag is not copied.
    pieces = zip(features.split(1024), gradient.split(1024), strict=True)
    return torch.cat([(piece - mean).mul_(slope).sum(1) for piece, slope in pieces]).cpu()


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
