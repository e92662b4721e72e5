"""Seeded properties of the bag reader, in every format."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from w2t_hf.bags import Bag, Provenance, load_bag, save_bag

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
features = arrays.arrays(
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    elements=st.floats(-1000, 1000, width=16),
)
every_format = pytest.mark.parametrize("suffix", [".safetensors", ".h5", ".pt", ".npy"])


def write(factory, suffix, array):
    # A new file each time, since an earlier bag may still be mapped.
    path = factory.mktemp("bag") / f"slide{suffix}"
    if suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["features"] = array
    elif suffix == ".npy":
        np.save(path, array)
    elif suffix == ".pt":
        torch.save(torch.from_numpy(array), path)
    else:
        save_bag(Bag(torch.from_numpy(array)), path)
    return path


@every_format
@seeded
@given(array=features, by_column=st.booleans())
def test_every_format_gives_the_same_float32_features(tmp_path_factory, suffix, array, by_column):
    bag = load_bag(write(tmp_path_factory, suffix, np.asfortranarray(array) if by_column else array))
    assert bag.features.dtype == torch.float32 and bag.features.tolist() == array.tolist()


@seeded
@given(array=features, name=st.text(min_size=1), mpp=st.floats(0.1, 8), data=st.data())
def test_what_is_saved_is_loaded(tmp_path_factory, array, name, mpp, data):
    coords = torch.from_numpy(data.draw(arrays.arrays(np.int64, (len(array), 2), elements=st.integers(0, 2**31))))
    bag = Bag(torch.from_numpy(array), coords, name, (2**31, 7), 256 / mpp, Provenance(f"lab/{name}", mpp, 256))
    save_bag(bag, path := tmp_path_factory.mktemp("bag") / "slide.safetensors")
    loaded = load_bag(path)
    assert loaded.coords.equal(coords)
    for field in ("slide_id", "slide_size", "patch_extent", "provenance"):
        assert getattr(loaded, field) == getattr(bag, field)


@every_format
@seeded
@given(array=features, data=st.data())
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path_factory, suffix, array, data):
    path = write(tmp_path_factory, suffix, array)
    whole = path.read_bytes()
    path.write_bytes(whole[: -data.draw(st.integers(1, len(whole)))])
    with pytest.raises(ValueError, match=path.name):
        load_bag(path)


@pytest.mark.parametrize("suffix", [".h5", ".pt", ".npy"])
@seeded
@given(array=features, value=st.sampled_from([np.nan, np.inf, -np.inf]), data=st.data())
def test_one_bad_value_anywhere_is_refused(tmp_path_factory, suffix, array, value, data):
    array.flat[data.draw(st.integers(0, array.size - 1))] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        load_bag(write(tmp_path_factory, suffix, array))
