from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from timm.layers import Attention
from transformers import Dinov2Config, Dinov2Model

pytest.importorskip("halide")

from w2t_hf.bags import load_bag
from w2t_hf.bags.formats import read_header
from w2t_hf.slides import embed_slides
from w2t_hf.slides.int16 import int16_copy
from w2t_hf.slides.int16.attention import Int16Attention
from w2t_hf.slides.int16.linear import Int16Linear


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize(("inputs", "outputs", "bias", "gelu"), [(64, 96, True, False), (50, 37, False, True)])
def test_a_linear_layer_holds_for_any_shape_and_any_scale_of_row(inputs, outputs, bias, gelu):
    linear = torch.nn.Linear(inputs, outputs, bias=bias)
    fast = Int16Linear(linear)
    fast.gelu = gelu
    for count in (1, 48, 101):
        rows = torch.randn(count, inputs) * torch.logspace(-3, 3, count)[:, None]
        assert error(fast(rows), torch.nn.functional.gelu(linear(rows)) if gelu else linear(rows)) < 1e-3


def test_the_largest_sums_do_not_overflow():
    linear = torch.nn.Linear(64, 64)
    # Rows that are all in one value, or equal to a row of weights, reach the bounds. Blank rows have no scale.
    extremes = torch.cat([torch.eye(64), -torch.eye(64), torch.ones(16, 64), -torch.ones(16, 64), torch.zeros(9, 64)])
    for weight in (torch.eye(64), torch.ones(64, 64), torch.eye(64).roll(16, 0), torch.zeros(64, 64)):
        linear.weight.copy_(weight)
        assert error(Int16Linear(linear)(extremes), linear(extremes)) < 1e-3


@pytest.mark.parametrize(("sharpness", "count"), [(0, 37), (1, 37), (4, 37), (1, 12), (1, 5)])
def test_attention_holds_from_even_to_sharp(sharpness, count):
    attention, tokens = Attention(64, num_heads=2, qkv_bias=True), sharpness * torch.randn(3, count, 64)
    assert error(Int16Attention(attention)(tokens), attention(tokens)) < 5e-3


def test_a_timm_vit_is_copied_and_runs_in_several_threads():
    plain = timm.create_model("test_vit", num_classes=0, img_size=80).eval()
    batches = torch.randn(8, 2, 3, 80, 80)
    expected = [plain(batch) for batch in batches]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(torch.no_grad()(int16_copy(plain)), batches))
    assert 0 < error(torch.cat(found), torch.cat(expected)) < 2e-3
    assert torch.equal(plain(batches[0]), expected[0])


def test_a_transformers_vit_is_copied_and_a_convolutional_network_is_not():
    plain = Dinov2Model(Dinov2Config(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=70)).eval()
    pixels = torch.randn(2, 3, 70, 70)
    assert 0 < error(int16_copy(plain)(pixels).pooler_output, plain(pixels).pooler_output) < 2e-3
    assert int16_copy(timm.create_model("test_efficientnet", num_classes=0)) is None


@pytest.mark.skipif(
    "AVX" not in torch.backends.cpu.get_cpu_capability() or torch.cuda.is_available(), reason="not used"
)
def test_real_tissue_is_embedded_in_int16(real_data, tmp_path):
    slide, features = real_data / "slides/CMU-1-Small-Region.svs", {}
    for float32 in (False, True):
        embed_slides([slide], tmp_path, encoder="dino-vit-s", float32=float32, progress=False)
        path = tmp_path / f"{slide.stem}.safetensors"
        features[read_header(path)["precision"]] = load_bag(path).features.clone()
    assert torch.cosine_similarity(features["int16"], features["float32"]).min() > 0.9999
