import cv2
import pytest
import tifffile
import timm
import torch

from dataset_builder.synthetic import draw_slide
from w2t_hf.slides import Slide

SOLID = {"growth_pattern": "solid", "haemorrhage": "present"}


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A timm folder with a small ResNet of random weights."""
    folder = tmp_path_factory.mktemp("encoders") / "tiny"
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False, pretrained_cfg_overlay={"input_size": (3, 64, 64)})
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """A folder of four slides, s0.tif to s3.tif. Copy before changing."""
    folder = tmp_path_factory.mktemp("drawn")
    for seed in range(4):
        draw_slide(folder / f"s{seed}.tif", SOLID, seed=seed)
    return folder


@pytest.fixture(scope="session")
def tissue(drawn):
    """512 x 512 pixels that are all tissue."""
    with Slide(drawn / "s0.tif") as slide:
        return slide.read_region(128, 128, 512, 512)


@pytest.fixture
def write_svs(tmp_path):
    def write(pixels, says="MPP = 0.5", *, name="slide.svs", levels=(1,), tile=256, rgb=False, compression="jpeg"):
        options = {"compressionargs": {"outcolorspace": "rgb"}} if rgb else {}
        with tifffile.TiffWriter(tmp_path / name) as file:
            for step in levels:
                file.write(
                    cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA),
                    tile=(tile, tile),
                    photometric="rgb",
                    compression=compression,
                    description=f"Aperio test|{says}",
                    metadata=None,
                    **options,
                )
        return tmp_path / name

    return write
