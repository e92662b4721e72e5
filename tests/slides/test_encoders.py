import argparse
import copy
import shutil
from unittest.mock import Mock

import numpy as np
import openslide
import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torchvision import transforms

from w2t_hf.bags import canonical_encoder, load_bag
from w2t_hf.bags.encoder_table import ENCODERS, IMAGENET_MEAN, IMAGENET_STD
from w2t_hf.bags.formats import read_header
from w2t_hf.slides import Slide, hipt, networks, open_bag
from w2t_hf.slides.embedding import fastest_precision
from w2t_hf.slides.encoder import load_encoder
from w2t_hf.slides.int8 import Int8Conv
from w2t_hf.slides.networks import Pooled, load_network
from w2t_hf.slides.speedups import HAS_ONEDNN, int8_copy, speed_up
from w2t_hf.slides.tiling import tile_slide

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["clam-resnet50", "dino-vit-s"])
def test_features_match_a_plain_timm_pass_over_openslides_pixels(real_data, write_svs, name):
    source = real_data / "slides/CMU-1-Small-Region.svs"
    piece = openslide.OpenSlide(source).read_region((1000, 1700), 0, (512, 256)).convert("RGB")
    piece.save(same_scale := write_svs(np.array(piece)).with_suffix(".png"))
    doubled = np.array(piece.resize((1024, 512), Image.BICUBIC))
    slides = {same_scale: 0.5, write_svs(doubled, name="a.svs"): 0.25, write_svs(doubled, tile=240, rgb=True): 0.25}
    is_resnet = name == "clam-resnet50"
    options = {"features_only": True, "out_indices": [3]} if is_resnet else {"num_classes": 0}
    model = timm.create_model(ENCODERS[name].source.removeprefix("timm/"), pretrained=True, **options).eval()
    resize = transforms.Resize(224, Image.BILINEAR if is_resnet else Image.BICUBIC)
    prepare = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    for path, mpp in slides.items():
        bag = open_bag(path, provenance=load_encoder(name).provenance(mpp=0.5), slide_mpp=mpp)
        plain, extent = openslide.open_slide(path), (int(bag.patch_extent),) * 2
        patches = [
            plain.read_region(xy, 0, extent).convert("RGB").reduce(extent[0] // 256) for xy in bag.coords.tolist()
        ]
        expected = model(torch.stack([prepare(patch) for patch in patches]))
        expected = expected[0].mean((2, 3)) if is_resnet else expected
        assert bag.features.shape == (2, ENCODERS[name].width)
        assert torch.cosine_similarity(bag.features, expected).min() > (0.9999 if mpp == 0.5 else 0.999)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(
    ("architecture", "arguments", "pooling"),
    [
        ("resnet10t", {}, "own"),
        ("resnet14t", {}, "own"),
        ("test_resnet", {}, "own"),
        ("test_vit", {"img_size": 80, "global_pool": "", "init_values": 0.1, "reg_tokens": 2}, "cls"),
        ("test_vit", {"img_size": 80, "global_pool": ""}, "cls + patch mean"),
        ("test_vit", {"img_size": 80, "global_pool": "avg"}, "own"),
        ("test_vit", {"img_size": 80, "qk_norm": True}, "own"),
    ],
)
def test_speedups_change_no_feature(architecture, arguments, pooling, on_cpu):
    torch.manual_seed(0)
    plain = Pooled(timm.create_model(architecture, num_classes=0, **arguments), pooling).eval()
    for name, value in plain.state_dict().items():
        if value.ndim == 1 or "qkv" in name:
            value += 0.2 * torch.rand_like(value)
    fast = speed_up(copy.deepcopy(plain), cls_only=pooling == "cls", on_cpu=on_cpu)
    for batch in (3, 1):
        pixels = torch.randn(batch, 3, 80, 80).contiguous(memory_format=torch.channels_last)
        assert (fast(pixels) - plain(pixels)).norm() < 1e-4 * plain(pixels).norm()


@pytest.mark.parametrize(("error", "precision"), [(0.0, "float16"), (1.0, "float32")])
def test_reduced_precision_is_used_only_where_the_features_hold(drawn, tiny_encoder, error, precision):
    encoder = copy.copy(load_encoder(tiny_encoder))

    def network(pixels):
        return pixels.mean((2, 3)) + torch.is_autocast_enabled("cpu") * error * torch.tensor([9.0, -9.0, 0])

    encoder.network, encoder.reduced, encoder.device = network, "float16", torch.device("cpu")
    encoder._integer_network = None
    assert fastest_precision(tile_slide(Slide(drawn / "s0.tif"), mpp=0.5, patch_size=64), encoder) == precision


def test_reduced_precision_holds_on_every_patch_and_float32_replaces_it(real_data, tmp_path, w2t):
    slide, path = real_data / "slides/CMU-1-Small-Region.svs", tmp_path / "CMU-1-Small-Region.safetensors"
    w2t("embed", slide, "--out", tmp_path)
    assert read_header(path)["precision"] == (load_encoder("clam-resnet50").reduced or "float32")
    reduced = load_bag(path).features.clone()
    w2t("embed", slide, "--out", tmp_path, "--float32")
    assert read_header(path)["precision"] == "float32"
    assert torch.cosine_similarity(reduced, load_bag(path).features).min() > 0.999


@pytest.mark.skipif(not HAS_ONEDNN, reason="torch has no oneDNN here")
@pytest.mark.parametrize("architecture", ["resnet10t", "resnet14t", "resnext26ts", "test_resnet"])
def test_int8_resnets_stay_close(architecture):
    torch.manual_seed(0)
    plain = Pooled(timm.create_model(architecture, num_classes=0, zero_init_last=False), "own")
    fast, pixels = int8_copy(plain.eval().requires_grad_(False)), torch.randn(1, 3, 80, 80)
    assert (fast is None) == (architecture == "resnext26ts")
    assert fast is None or 0 < (fast(pixels) - plain(pixels)).norm() < 0.03 * plain(pixels).norm()


@pytest.mark.skipif(not HAS_ONEDNN, reason="torch has no oneDNN here")
@pytest.mark.parametrize("value", [0.0, 7.0])
def test_int8_does_not_overflow_on_the_largest_weights_and_inputs(value):
    conv, image = torch.nn.Conv2d(64, 16, 3).requires_grad_(False), torch.full((1, 64, 5, 6), value)
    conv.weight.fill_(1)
    assert torch.allclose(Int8Conv(conv, relu=False)(image), conv(image), rtol=0.01)


@pytest.mark.parametrize(
    ("name", "architecture", "config"),
    [
        ("uni", "vit_large_patch16_224", {}),
        ("uni2-h", "vit_giant_patch14_224", {}),
        ("virchow2", "vit_huge_patch14_224", {"reg_tokens": 4, "mlp_ratio": 5.3375}),
        ("virchow2-cls", "vit_huge_patch14_224", {"reg_tokens": 4, "mlp_ratio": 5.3375}),
        ("h-optimus-0", "vit_giant_patch14_reg4_dinov2", {"img_size": 224}),
    ],
)
def test_gated_rows_build_and_have_their_width(monkeypatch, name, architecture, config):
    create = timm.create_model
    monkeypatch.setattr(networks, "_read_json", lambda *_: {"architecture": architecture})
    monkeypatch.setattr(timm, "create_model", lambda *_, **row: create(architecture, **{**config, **row, "depth": 1}))
    with torch.device("meta"):
        network, spec = load_network(name)
        assert network(torch.empty(2, 3, 224, 224)).shape == (2, spec.width)


def test_a_gated_or_unknown_encoder_says_what_to_do(monkeypatch):
    monkeypatch.setattr(networks, "hf_hub_download", Mock(side_effect=GatedRepoError("403", response=Mock())))
    with pytest.raises(OSError, match="https://huggingface.co/MahmoodLab/UNI, then run `hf auth login`"):
        load_network("uni")
    with pytest.raises(ValueError, match="clam-resnet50"):
        load_network("resnet5o")


def test_a_transformers_folder_loads_offline_by_path_or_as_a_copy_of_a_row(tmp_path):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    folder, pixels = tmp_path / "phikon", torch.randn(2, 3, 32, 32)
    model = ViTModel(ViTConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8, image_size=32)).eval()
    model.save_pretrained(folder)
    ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3]).save_pretrained(folder)
    network, spec = load_network(str(folder))
    assert torch.allclose(network(pixels), model(pixels).last_hidden_state[:, 0])
    assert str(spec.preprocessing) == "32 px bilinear, mean 0.1 0.2 0.3, std 0.5 0.5 0.5"
    assert load_network("owkin/phikon", tmp_path)[1] is ENCODERS["phikon"]


def test_a_local_encoder_is_known_by_what_it_holds(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_encoder, "dino")
    assert canonical_encoder("dino").startswith("local:dino@")
    moved = shutil.copytree(tiny_encoder, tmp_path / "tiny")
    assert canonical_encoder(moved) == canonical_encoder(tiny_encoder)
    with (moved / "model.safetensors").open("ab") as file:
        file.write(b" ")
    assert canonical_encoder(moved) != canonical_encoder(tiny_encoder)


def test_hipt_loads_files_laid_out_as_the_authors(tmp_path):
    with pytest.raises(OSError, match="vit256_small_dino.pth.*--weights"):
        load_network("hipt-4k", tmp_path)
    first = VisionTransformer(embed_dim=384, num_heads=6, num_classes=3, weight_init="skip").state_dict()
    second = VisionTransformer(embed_dim=192, depth=6, num_heads=6, num_classes=3, weight_init="skip").state_dict()
    second = {key: value for key, value in second.items() if "patch_embed" not in key}
    second |= {"phi.0.weight": torch.randn(192, 384), "phi.0.bias": torch.randn(192)}
    for name, state in (("vit256_small_dino.pth", first), ("vit4k_xs_dino.pth", second)):
        teacher = {f"module.backbone.{key}": value for key, value in state.items()}
        torch.save({"teacher": teacher, "args": argparse.Namespace(), "lr": np.float64(1)}, tmp_path / name)
    network = load_network("hipt-4k", tmp_path)[0].backbone
    assert network.patches(torch.zeros(1, 3, 256, 256)).shape == (1, 384)
    grid = torch.randn(1, 384, 16, 16)
    phi = torch.nn.functional.gelu(grid.flatten(2).mT @ second["phi.0.weight"].T + second["phi.0.bias"])
    assert torch.allclose(network.regions.patch_embed(grid), phi, atol=1e-3)
    assert network.regions(grid).shape == (1, 192)


def test_hipt_keeps_each_patch_in_its_place_in_the_grid():
    numbers = torch.arange(512.0).view(2, 1, 16, 16)
    pixels = torch.nn.functional.interpolate(numbers, scale_factor=256)
    assert hipt.Regions(lambda patches: patches[:, :, 7, 7], lambda grid: grid)(pixels).equal(numbers)
