import json

import numpy as np
import pytest
import torch
from PIL import Image

from dataset_builder.synthetic import draw_slide
from w2t_hf.bags import load_bag
from w2t_hf.slides import Slide
from w2t_hf.slides.networks import load_network

dino = pytest.importorskip("training.pretrain_encoder", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
SMALL = {"architecture": "test_vit", "image_size": 32, "mpp": 2, "patch_size": 40, "prototypes": 256}
SMALL |= {"learning_rate": 2e-4, "seed": 0}


@pytest.fixture
def kinds(tmp_path):
    """Three images at 2 mpp, each of one kind of tissue."""
    paths = []
    for task, label in (("growth_pattern", "solid"), ("haemorrhage", "present"), ("haemorrhage", "absent")):
        boxes = draw_slide(tmp_path / "drawn.tif", {task: label})[task] or [(256, 256, 256, 256)]
        middle = Slide(tmp_path / "drawn.tif").read_region(*boxes[0], size=(64, 64))[12:52, 12:52]
        paths.append(tmp_path / f"{label}.png")
        Image.fromarray(np.tile(middle, (3, 3, 1))).save(paths[-1])
    return paths


def test_a_short_run_learns_and_embed_takes_its_result(w2t, kinds, tmp_path):
    out, chosen = tmp_path / "mine", {**SMALL, "steps": 100, "batch_size": 32, "local_views": 0}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]
    command = ["pretrain-encoder", *kinds, "--out", out, "--slide-mpp", 2, "--workers", 0, *options]
    w2t(*command)
    losses = json.loads((out / "pretraining.json").read_text())["losses"]
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:20])

    # A collapsed network also has a low loss, so the kinds of tissue must have moved apart too.
    settings = dino.PretrainSettings(**chosen)
    views = [dino._Views({"one": path}, {"one": 2}, settings) for path in kinds]
    crops = torch.cat([torch.cat(kind[index]) for kind in views for index in range(15)])

    def variance_between_kinds(network):
        features = network.eval()(crops).detach()
        return features.unflatten(0, (3, -1)).mean(1).var(0, correction=0).sum() / features.var(0).sum()

    torch.manual_seed(settings.seed)
    untrained = dino._Dino(settings).backbone
    assert variance_between_kinds(load_network(str(out))[0]) > 1.1 * variance_between_kinds(untrained)

    w2t("embed", kinds[0], "--encoder", out, "--slide-mpp", 2, "--mpp", 2, "--patch-size", 40, "--out", tmp_path / "b")
    assert load_bag(tmp_path / "b/solid.safetensors").features.shape == (9, 64)
    assert "finished model" in w2t(*command, expect=1).err


def test_a_stopped_run_goes_on_from_its_last_save(kinds, tmp_path, monkeypatch):
    def run(steps):
        settings = dino.PretrainSettings(**SMALL, steps=steps, batch_size=4, local_views=2)
        return dino.pretrain_encoder(kinds, tmp_path / "mine", settings, slide_mpp=2)

    monkeypatch.setattr(dino, "SAVE_STEPS", 3)
    with monkeypatch.context() as stopped:
        stopped.setattr(dino, "_save", lambda *_: None)
        first = run(5)
    with pytest.raises(ValueError, match="other settings"):
        run(6)
    updates = []
    monkeypatch.setattr(dino, "update_momentum", lambda *_: updates.append(1))
    second = run(5)
    assert (second[:3], len(second), len(updates)) == (first[:3], 5, 2)
