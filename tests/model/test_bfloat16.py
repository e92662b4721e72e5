"""Large bags on a CPU with bfloat16. Any other CPU emulates it here."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from w2t_hf.models import layers
from w2t_hf.models.configuration_slide import BagEncoderConfig
from w2t_hf.models.cpu_attention import LARGE_BAG, chunked_attention


@pytest.fixture
def encoder(monkeypatch):
    monkeypatch.setattr(layers, "has_bfloat16", lambda _: True)
    torch.manual_seed(0)
    return layers.BagEncoder(BagEncoderConfig(feature_dim=12, hidden_size=32, intermediate_size=48)).eval()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("shared", [0, 30])
def test_chunked_attention_and_its_gradients_match_the_fused_kernel(shared):
    torch.manual_seed(0)
    queries, keys, values, slope = torch.randn(4, 2, 1100, 16)
    inputs = [part.clone().requires_grad_() for part in (queries, keys + shared, values)]
    expected = scaled_dot_product_attention(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found = chunked_attention(*inputs)
    assert error(found, expected) < 0.01
    for one, other in zip(*(torch.autograd.grad(output, inputs, slope) for output in (found, expected)), strict=True):
        assert error(one, other) < 0.01


def test_only_large_bags_are_reduced_whatever_their_neighbours(encoder):
    sizes = [LARGE_BAG - 1, LARGE_BAG, 3]
    features = torch.randn(sum(sizes), 12)
    small, large, tiny = encoder(features, sizes).split(sizes)
    torch.testing.assert_close(large, encoder(features.split(sizes)[1], sizes[1:2]), atol=0.02, rtol=0)
    encoder.config.bfloat16 = False
    exact = encoder(features, sizes).split(sizes)
    assert error(small, exact[0]) < 1e-5 and error(tiny, exact[2]) < 1e-5
    assert large.dtype == torch.float32 and 1e-4 < error(large, exact[1]) < 0.01


def test_training_keeps_no_patches_by_patches_matrix(encoder):
    patches, kept = 3000, []

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        encoder.train()(torch.randn(patches, 12), [patches])
    assert 0 < sum(kept) < patches**2
