"""Every step of replacing a folder is made to fail in turn: by a kill, by an interrupt, and by a full disk."""

import errno
import os
import shutil
import signal
import sys
from itertools import count

import pytest

from dataset_builder.build import build_dataset
from dataset_builder.folder import open_dataset
from w2t_hf.bags import load_bag, loading, save_bag
from w2t_hf.files import MARKER, atomic_folder, check_folder, claim_folder, move_files

OLD = {"config.json": "old", "weights": "old", "parts/a": "old", "parts/gone": "old"}
NEW = {"config.json": "new", "weights": "new", "parts/a": "new", "parts/added": "new"}
USERS = {"notes.txt": "mine", "parts/mine": "mine", "report/page": "mine"}
FAULTS = {"kill": None, "interrupt": KeyboardInterrupt(), "full disk": OSError(errno.ENOSPC, "No space left")}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def build(folder, files):
    with atomic_folder(folder, "thing") as fresh:
        put(fresh, files)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def fails(work, step, fault):
    """Do `work` in a child, with `fault` in place of its `step`-th change to the disk. False if it has fewer."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != 0
    steps = count()

    def strike(event, arguments):
        is_write = event == "open" and arguments[2] & os.O_CREAT
        if (is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(steps) == step:
            raise fault or os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(strike)
        work()
    finally:
        os._exit(next(steps) > step)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rebuild_that_fails_at_any_step_leaves_one_whole_version_and_the_users_files(tmp_path, fault):
    folder = tmp_path / "parent" / "out"
    for step in count():
        shutil.rmtree(folder.parent, ignore_errors=True)
        build(folder, OLD)
        put(folder, USERS)
        if not fails(lambda: build(folder, NEW), step, FAULTS[fault]):
            break
        ours = {name: text for name, text in content(folder).items() if name not in USERS}
        assert ours in (OLD, NEW) or (fault == "kill" and not folder.exists())
        with pytest.raises(ZeroDivisionError), atomic_folder(folder, "thing"):
            raise ZeroDivisionError
        assert content(folder) in (OLD | USERS, NEW | USERS)
        build(folder, NEW)
        assert content(folder) == NEW | USERS and list(folder.parent.iterdir()) == [folder]
    assert step > 15 and content(folder) == NEW | USERS


def test_a_move_that_is_killed_at_any_step_never_loads_as_a_mixture_and_can_be_finished(tmp_path):
    folder, source = tmp_path / "out", tmp_path / "new"
    for step in count():
        shutil.rmtree(tmp_path)
        build(folder, OLD)
        put(folder, USERS)
        build(source, NEW)
        if not fails(lambda: move_files(source, folder, keystones=["config.json"]), step, None):
            break
        assert "config.json" not in content(folder) or content(folder) in (OLD | USERS, NEW | USERS)
        move_files(source, folder, keystones=["config.json"])
        assert content(folder) == NEW | USERS
    assert step > 10


def test_a_file_of_the_users_is_never_replaced_by_one_of_its_name(tmp_path):
    build(tmp_path / "out", OLD)
    put(tmp_path / "out", {"parts/added": "mine"})
    build(tmp_path / "new", NEW)
    with pytest.raises(FileExistsError, match="did not write .*added"):
        build(tmp_path / "out", NEW)
    with pytest.raises(FileExistsError, match="did not write .*added"):
        move_files(tmp_path / "new", tmp_path / "out", keystones=[])
    assert content(tmp_path / "out") == OLD | {"parts/added": "mine"}


def test_of_two_builds_at_once_the_first_stops_and_the_second_is_whole(tmp_path):
    with pytest.raises(FileExistsError, match="Another command"), atomic_folder(tmp_path / "out", "thing") as fresh:
        fails(lambda: build(tmp_path / "out", NEW), 10**6, None)
        put(fresh, {"half": "old"})
    assert content(tmp_path / "out") == NEW


def test_a_marker_that_was_cut_short_claims_only_an_empty_folder(tmp_path):
    (tmp_path / MARKER).touch()
    put(claim_folder(tmp_path, "report"), USERS)
    (tmp_path / MARKER).write_text("")
    with pytest.raises(FileExistsError):
        check_folder(tmp_path, "dataset")


@pytest.mark.parametrize("fault", ["interrupt", "full disk"])
def test_a_failed_write_leaves_the_bag_and_the_dataset_as_they_were(planted, tmp_path, monkeypatch, fault):
    source, out = planted.dataset.root.parent, shutil.copytree(planted.dataset.root, tmp_path / "planted")
    put(out, USERS)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    write, writes = loading.save_file, count(1)

    def write_half(tensors, path, **options):
        write(tensors, path, **options)
        if next(writes) >= 20:
            os.truncate(path, path.stat().st_size // 2)
            raise FAULTS[fault]

    monkeypatch.setattr(loading, "save_file", write_half)
    with pytest.raises(type(FAULTS[fault])):
        build_dataset(qa=[source / "qa.json"], bags=source / "bags", out=out)
    with pytest.raises(type(FAULTS[fault])):
        save_bag(load_bag(out / "bags/P0001.safetensors"), out / "bags/P0000.safetensors")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_rebuilt_dataset_keeps_the_users_files_and_drops_its_own_old_ones(planted, tmp_path):
    put(shutil.copytree(planted.dataset.root, tmp_path / "planted"), USERS)
    planted.write(tmp_path, patients=20)
    assert len(list((tmp_path / "planted/bags").iterdir())) == len(open_dataset(tmp_path / "planted").rows()) / 4 == 20
    assert all((tmp_path / "planted" / name).read_text() == "mine" for name in USERS)


@pytest.mark.parametrize(
    "command",
    [
        "demo --out {out}",
        "train --dataset {data} --output_dir {out} --overwrite_output_dir",
        "merge {model} --out {out}",
        "evaluate {model} --dataset {data} --out {out}",
        "crossval --dataset {data} --out {out}",
        "reproduce --from {benchmark} --out {out}",
        "dataset build --qa {source}/qa.json --bags {source}/bags --out {out}",
    ],
)
@pytest.mark.parametrize("owner", ["the user", "another command"])
def test_no_command_writes_in_a_folder_that_it_did_not_make(w2t, planted, planted_model, tmp_path, command, owner):
    out, data = tmp_path / "out", planted.dataset.root
    for name in ("out", "wsi-vqa", "hipt", "clinical/biotab"):
        (tmp_path / name).mkdir(parents=True)
    put(out if owner == "the user" else claim_folder(out, "thing"), USERS)
    names = {"out": out, "data": data, "source": data.parent, "model": planted_model, "benchmark": tmp_path}
    assert "did not write" in w2t(*(word.format(**names) for word in command.split()), expect=1).err
    assert content(out) == USERS
