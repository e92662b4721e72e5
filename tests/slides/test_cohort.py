import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from PIL import Image

from w2t_hf.bags import Provenance, find_bags, load_bag
from w2t_hf.slides import embed_slides, find_inputs, find_slides, open_bag


@pytest.fixture
def embed(w2t, tiny_encoder, tmp_path):
    return lambda *more, expect=0: w2t(
        "embed", "--encoder", tiny_encoder, "--out", tmp_path / "bags", *more, expect=expect
    )


def test_a_bag_describes_itself_and_a_rerun_skips_it(embed, drawn, tmp_path):
    assert "embedded: 1 (9 patches)" in embed(drawn / "s0.tif").out
    path = tmp_path / "bags/s0.safetensors"
    bag, written = load_bag(path), path.stat().st_mtime_ns
    assert (bag.slide_id, bag.slide_size, bag.patch_extent, bag.provenance.mpp) == ("s0", (768, 768), 256, 0.5)
    assert os.fsencode(tmp_path.parent.name) not in path.read_bytes()
    assert Image.open(tmp_path / "bags/masks/s0.jpg").size == (1024, 1024)
    assert "embedded: 3 (27 patches). Already done: 1" in embed(drawn).out
    assert path.stat().st_mtime_ns == written
    assert find_inputs([tmp_path / "bags", drawn]) == find_bags(tmp_path / "bags")


def test_settings_are_never_mixed_and_a_corrected_scale_is_applied(embed, drawn, tmp_path):
    embed(drawn / "s0.tif")
    assert "Name another folder" in embed(drawn, "--mpp", 1, expect=1).err
    assert len(find_bags(tmp_path / "bags")) == 1
    embed(drawn / "s0.tif", "--slide-mpp", 0.25)
    assert load_bag(tmp_path / "bags/s0.safetensors").patch_extent == 512


def test_a_folder_of_the_users_is_left_alone(embed, drawn, tmp_path):
    shutil.copytree(drawn, tmp_path / "bags")
    assert "did not write" in embed(drawn, expect=1).err


def test_bad_slides_are_listed_and_do_not_stop_the_rest(embed, drawn, tmp_path, write_svs):
    shutil.copy(drawn / "s0.tif", tmp_path / "z.tif")
    (tmp_path / "empty.ndpi").touch()
    (tmp_path / "gone.svs").symlink_to(tmp_path / "nowhere")
    write_svs(torch.full((512, 512, 3), 240, dtype=torch.uint8).numpy(), name="glass.svs")
    Image.new("RGB", (9, 9)).save(tmp_path / "z_thumb.jpg")
    out = embed(tmp_path, expect=1).out
    assert "empty.ndpi cannot be read" in out and "glass.svs shows no tissue" in out
    summary = json.loads((tmp_path / "bags/summary.json").read_text())
    assert (summary["embedded"], set(summary["failed"])) == ({"z": 9}, {"empty", "glass", "gone"})
    assert set(find_slides(tmp_path)) == {"z", "empty", "glass", "gone"}


def test_slides_of_one_name_never_overwrite_each_other(embed, drawn, tmp_path):
    for folder, source in (("a", "s0"), ("b", "s1"), ("copy", "s1")):
        (tmp_path / "in" / folder).mkdir(parents=True)
        shutil.copy(drawn / f"{source}.tif", tmp_path / "in" / folder / "HE.tif")
    assert "shares its name" in embed(tmp_path / "in").out
    assert [load_bag(path).slide_id for path in find_bags(tmp_path / "bags")] == ["a_HE", "b_HE"]
    embed(tmp_path / "in/a")
    first = (tmp_path / "bags/HE.safetensors").read_bytes()
    assert "came from another slide" in embed(tmp_path / "in/b", expect=1).out
    assert (tmp_path / "bags/HE.safetensors").read_bytes() == first


def test_each_real_slide_gives_a_bag_or_the_cause(embed, real_data, tmp_path):
    out = embed(real_data / "slides", expect=1).out
    assert all(cause in out for cause in ("too coarse", "claims 1000 microns", "states neither"))
    assert out.count("--slide-mpp") == 3
    (tmp_path / "scales.csv").write_text("slide,mpp\ntcga-cr-7395-01a-01-ts1.svs,0.25\n")
    embed(real_data / "slides", "--slide-mpp", tmp_path / "scales.csv", expect=1)
    bags = [load_bag(path) for path in find_bags(tmp_path / "bags")]
    assert [(bag.patch_extent, 40 < len(bag.features) < 60) for bag in bags] == [(256, True), (512, True)]


def test_a_raw_slide_is_embedded_as_the_training_bags_were_or_refused(drawn, tiny_encoder, tmp_path, monkeypatch):
    slide, threads = drawn / "s0.tif", torch.get_num_threads()
    embed_slides(slide, tmp_path, encoder=tiny_encoder, mpp=1.0, patch_size=100)
    stored = load_bag(tmp_path / "s0.safetensors")
    made = stored.provenance
    with pytest.raises(OSError, match="local folder called tiny"):
        open_bag(slide, provenance=made)
    torch.set_num_threads(3)
    again = open_bag(slide, provenance=made, bag_encoder=str(tiny_encoder))
    assert torch.get_num_threads() == 3
    torch.set_num_threads(threads)
    assert torch.allclose(again.features, stored.features, atol=1e-5) and again.coords.equal(stored.coords)
    monkeypatch.setenv("W2T_WEIGHTS", str(tiny_encoder.parent))
    for other in (
        Provenance(),
        replace(made, mpp=None),
        replace(made, pooling="max"),
        replace(made, normalisation="x"),
    ):
        with pytest.raises(ValueError, match="training bags"):
            open_bag(slide, provenance=other)


def test_a_killed_run_leaves_whole_bags_and_goes_on(embed, drawn, tiny_encoder, tmp_path):
    (slides := tmp_path / "in").mkdir()
    for number in range(40):
        shutil.copy(drawn / "s0.tif", slides / f"{number}.tif")
    command = [sys.executable, "-m", "w2t_cli", "embed", slides, "--encoder", tiny_encoder, "--out", tmp_path / "bags"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(list(tmp_path.glob("bags/*.safetensors"))) < 2:
            time.sleep(0.005)
        process.kill()
    done = len(find_bags(tmp_path / "bags"))
    assert 2 <= done < 40
    (tmp_path / "bags/.9.safetensors.1.partial").touch()
    assert f"Already done: {done}." in embed(slides).out
    assert load_bag(find_bags(tmp_path / "bags")).features.shape[0] == 40 * 9
    assert not list(tmp_path.rglob("*.partial"))


def test_accelerate_shares_the_slides_and_one_failure_stops_no_process(drawn, tiny_encoder, tmp_path, free_port):
    (tmp_path / "bad.svs").touch()
    port = free_port()
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command = [
        "-m",
        "w2t_cli",
        "embed",
        drawn,
        tmp_path / "bad.svs",
        "--encoder",
        tiny_encoder,
        "--out",
        tmp_path / "b",
    ]
    run = subprocess.run(launch + command, capture_output=True, text=True, timeout=600)
    assert run.returncode and run.stdout.count("embedded: 4 (36 patches). Already done: 0. Failed: 1.") == 1, run.stderr
    assert "Slide 3 of 3" in run.stderr and "Slide 2 of 2" in run.stderr
    assert len(find_bags(tmp_path / "b")) == 4
