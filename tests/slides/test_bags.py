import json
import os
import pickle

import h5py
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from w2t_hf.bags import Bag, Provenance, canonical_encoder, encoder_terms, find_bags, load_bag, save_bag, slide_id

CORNERS = np.array([[1024, 0], [1536, 0], [1024, 512]])


def features(width=1024):
    return np.random.default_rng(0).random((3, width), np.float32)


def write_h5(path, file_says=None, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(file_says or {})
        for key, value in arrays.items():
            array, says = value if isinstance(value, tuple) else (value, {})
            file.create_dataset(key, data=array).attrs.update(says)
    return path


def test_a_saved_bag_loads_whole_and_equal_bags_are_equal_files(tmp_path):
    made = Provenance("mine", 0.5, 256, "cls", "none")
    bag = Bag(torch.rand(3, 8), torch.from_numpy(CORNERS), "präparat 1", (4000, 3000), 512.0, made)
    one, two, plain = tmp_path / "1.safetensors", tmp_path / "2.safetensors", tmp_path / "plain"
    save_bag(bag, one), save_bag(bag, two), plain.touch()
    loaded = load_bag(one)
    assert loaded.features.equal(bag.features) and loaded.coords.equal(bag.coords)
    assert list(vars(loaded).values())[2:] == ["präparat 1", (4000, 3000), 512.0, made]
    assert one.read_bytes() == two.read_bytes()
    assert one.stat().st_mode == plain.stat().st_mode


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's count of shared pages")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npy"])
def test_a_large_bag_is_mapped_and_not_copied(tmp_path, suffix):
    path, large = tmp_path / f"large{suffix}", torch.ones(20_000, 1024)
    savers = {".safetensors": lambda: save_bag(Bag(large), path), ".pt": lambda: torch.save(large, path)}
    savers.get(suffix, lambda: np.save(path, large.numpy()))()
    before = psutil.Process().memory_info()
    bag = load_bag(path)
    after = psutil.Process().memory_info()
    assert (after.rss - after.shared) - (before.rss - before.shared) < large.nbytes / 4
    assert bag.features.equal(large)


def test_clam_and_hipt_files(real_data):
    (path,) = find_bags(real_data / "clam")
    bag = load_bag(path)
    assert (path.suffix, bag.coords.shape, bag.patch_extent, bag.provenance) == (".h5", (195, 2), 256, Provenance())
    assert bag.features.equal(load_bag(path.with_suffix(".pt")).features)
    regions = load_bag(find_bags(real_data / "hipt")[0], encoder="HIPT 4K")
    assert regions.slide_id == "TCGA-05-4244-01Z-00-DX1.d4ff32cd-38cf-40ea-8213-45c2b100ac01"
    assert (regions.features.shape[1], regions.provenance.encoder) == (192, "hipt-4k")


def test_trident(tmp_path):
    says = {"patch_size": 256, "patch_size_level0": 512, "target_magnification": 20}
    says |= {"level0_width": 9000, "level0_height": 7000}
    bag = load_bag(write_h5(tmp_path / "a.h5", features=(features(), {"encoder": "uni_v1"}), coords=(CORNERS, says)))
    assert (bag.coords.tolist(), bag.patch_extent, bag.slide_size) == (CORNERS.tolist(), 512, (9000, 7000))
    assert list(vars(bag.provenance).values())[:4] == ["uni", 0.5, 256, "cls"]
    assert load_bag(write_h5(tmp_path / "b.h5", features=features()[0], coords=CORNERS)).features.shape == (1, 1024)


def test_a_name_that_means_other_pooling_is_not_taken_for_ours(tmp_path):
    path = write_h5(tmp_path / "a.h5", features=(features(1536), {"encoder": "midnight12k"}))
    assert load_bag(path).provenance.encoder == "trident:midnight12k"


def test_stamp_micrometres_become_pixels_only_with_the_slides_scale(tmp_path):
    says = {"extractor": "virchow2-0a1b2c3d", "unit": "um", "tile_size_um": 128.0, "tile_size_px": 224}
    path = write_h5(tmp_path / "a.h5", says, feats=features(1280).astype(np.float16), coords=CORNERS * 0.25)
    bag = load_bag(path, slide_mpp=0.25)
    assert (bag.coords.tolist(), bag.patch_extent, bag.features.dtype) == (CORNERS.tolist(), 512, torch.float32)
    assert (bag.provenance.encoder, bag.provenance.mpp) == ("virchow2-cls", 128 / 224)
    assert load_bag(path).coords is None


def test_slideflow_centres_become_corners(tmp_path):
    torch.save(torch.from_numpy(features()), tmp_path / "a.b.pt")
    np.savez(tmp_path / "a.b.index.npz", CORNERS + 256)
    config = {"extractor": {"class": "slideflow.uni.UNIFeatures", "kwargs": {}}, "tile_px": 256, "tile_um": 128}
    (tmp_path / "bags_config.json").write_text(json.dumps(config))
    bag = load_bag(find_bags(tmp_path))
    assert (bag.coords.tolist(), bag.provenance.encoder, bag.provenance.mpp) == (CORNERS.tolist(), "uni", 0.5)


def test_a_leading_axis_and_other_number_types(tmp_path):
    bag = load_bag(write_h5(tmp_path / "a.h5", features=features(1536)[None], coords=CORNERS[None]))
    assert (bag.features.shape, bag.coords.tolist()) == ((3, 1536), CORNERS.tolist())
    np.save(tmp_path / "b.npy", np.asfortranarray(features().astype(">f8")))
    assert load_bag(tmp_path / "b.npy").features.equal(torch.from_numpy(features()))


@pytest.mark.parametrize("suffix", [".pt", ".npy"])
def test_objects_are_never_unpickled(tmp_path, suffix):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / f"a{suffix}"
    path.write_bytes(pickle.dumps(MakesFolder(), protocol=2))
    with pytest.raises(ValueError, match=path.name):
        load_bag(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"features": np.zeros((0, 8))}, "no patches"),
        ({"features": np.array([[1, np.nan]])}, "NaN"),
        ({"features": np.array([[1, 1e300]])}, "infinite"),
        ({"features": np.ones((2, 4, 4))}, "shape"),
        ({"features": np.ones((2, 4), int)}, "not floats"),
        ({"features": np.ones((2, 4)), "coords": CORNERS}, "coordinates"),
        ({"coords": CORNERS}, "no `features`"),
    ],
)
def test_bad_bags_are_refused_by_name(tmp_path, arrays, cause):
    with pytest.raises(ValueError, match=f"bad.h5.*{cause}"):
        load_bag(write_h5(tmp_path / "bad.h5", **arrays))


@pytest.mark.parametrize("share", [0, 0.7])
def test_files_cut_short_are_refused_by_name(tmp_path, share):
    save_bag(Bag(torch.ones(9, 99)), tmp_path / "a.safetensors")
    torch.save(torch.ones(9, 99), tmp_path / "b.pt")
    np.save(tmp_path / "c.npy", features())
    write_h5(tmp_path / "d.h5", features=features())
    for path in list(tmp_path.iterdir()):
        os.truncate(path, int(path.stat().st_size * share))
        assert path in find_bags(tmp_path)
        with pytest.raises(ValueError, match=f"{path.name} cannot be read"):
            load_bag(path)


def test_a_newer_format_is_refused(tmp_path):
    save_file({"features": torch.ones(1, 1)}, tmp_path / "a.safetensors", {"format_version": "2"})
    with pytest.raises(ValueError, match="newer W2T"):
        load_bag(tmp_path / "a.safetensors")


def test_declarations_fill_gaps_and_may_not_contradict(tmp_path):
    np.save(tmp_path / "a.npy", features())
    bag = load_bag(tmp_path / "a.npy", encoder="resnet50.tv_in1k", mpp=0.5)
    assert list(vars(bag.provenance).values())[:4] == ["clam-resnet50", 0.5, None, "layer3 mean"]
    save_bag(bag, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match="--bag-encoder declares uni"):
        load_bag(tmp_path / "b.safetensors", encoder="MahmoodLab/UNI")
    with pytest.raises(ValueError, match="1024 wide.*384 wide"):
        load_bag(tmp_path / "a.npy", encoder="dino")
    with pytest.raises(ValueError, match="cannot be pooled"):
        load_bag([tmp_path / "a.npy", tmp_path / "b.safetensors"])


def test_pooling_keeps_the_order_and_drops_coordinates(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        write_h5(tmp_path / f"{name}.h5", features=np.full((3, 2), value), coords=CORNERS)
    bag = load_bag(["b.h5", "a.h5"], dataset=tmp_path)
    assert (bag.features[:, 0].tolist(), bag.coords) == ([2, 2, 2, 1, 1, 1], None)
    with pytest.raises(ValueError, match="outside the dataset"):
        load_bag("../a.h5", dataset=tmp_path / "inner")


def test_finding_passes_over_side_files_and_refuses_two_of_one_name(tmp_path):
    kept = write_h5(tmp_path / "h5_files/a.h5", features=features())
    write_h5(tmp_path / "patches/a.h5", coords=CORNERS)
    write_h5(tmp_path / "pt_files/a.pt"), write_h5(tmp_path / "._b.h5")
    assert find_bags(tmp_path) == [kept]
    write_h5(tmp_path / "other/a.h5", features=features())
    with pytest.raises(ValueError, match="one name"):
        find_bags(tmp_path)


def test_names():
    assert canonical_encoder("hf-hub:timm/resnet18.a1_in1k") == canonical_encoder("resnet18.a1_in1k")
    assert canonical_encoder("paige-ai/Virchow2") == "virchow2"
    assert "Non-commercial" in encoder_terms("uni_v2") and encoder_terms("unheard-of") is None
    assert [slide_id(name) for name in ("a.b.svs", "a.ome.tiff")] == ["a.b", "a"]
