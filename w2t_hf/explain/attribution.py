"""Each patch's part in a score: the gradient, times how the patch differs from the slide's average patch.

To first order, that is what the score would lose if the patch were ordinary tissue of the same slide.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from w2t_hf.bags import Bag
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models.modeling_w2t import EncodedSlides
from w2t_hf.models.readout import summarise


def attribute(checkpoint: Checkpoint, bag: Bag, score: Callable[[Any], Tensor]) -> Tensor:
    """One value a patch. `score` takes the encoded slide."""
    model, total = checkpoint.model, torch.zeros(len(bag.features))
    if model.config.without_slides:
        return total
    slides = checkpoint.encode([bag])
    with torch.inference_mode(False), torch.enable_grad():
        features = _leaf(bag.features.float().to(model.device))
        inputs = [features]
        if isinstance(slides, EncodedSlides):
            # Starting from the stored keys and values spares the encoder, whose cost can be quadratic in patches.
            memory = [[(_leaf(keys), _leaf(values))] for ((keys, values),) in slides.memory]
            inputs += [part for (pair,) in memory for part in pair]
            slides = replace(slides, memory=memory)
            if slides.findings is not None:
                slides.findings = model.readout(summarise(features)[None])
        else:
            slides = model.encode_slides(features, torch.tensor([len(features)]))
        value = score(slides)
        gradients = torch.autograd.grad(value, inputs, allow_unused=True) if value.requires_grad else ()
    for states, gradient in zip(inputs, gradients, strict=False):
        if gradient is not None:
            total += _times_difference(gradient, states.detach())
    return total


def _leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()


def _times_difference(gradient: Tensor, states: Tensor) -> Tensor:
    """Patches lie along the last axis but one. In pieces, so that a large bag is not copied."""
    mean = states.mean(-2, keepdim=True)
    pieces = zip(gradient.split(1024, dim=-2), states.split(1024, dim=-2), strict=True)
    products = torch.cat([(piece - mean).mul_(slope).sum(-1) for slope, piece in pieces], dim=-1)
    return products.reshape(-1, states.shape[-2]).sum(0).float().cpu()
