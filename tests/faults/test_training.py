"""Training that is killed, interrupted or out of disk."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from training.arguments import training_arguments
from training.recipes.base import Recipe
from training.train import train
from training.trainer import SlideTrainer
from w2t_hf import Checkpoint, files

QUIET = ["--disable_tqdm", "true", "--least_steps", "0"]
PAPER = [*QUIET, "--config_overrides", "hidden_size=16,intermediate_size=16,encoder_layers=1,decoder_layers=1"]
PAPER += ["--per_device_train_batch_size", "6"]


def fit(dataset, out, preset, *flags, seed=42):
    arguments = training_arguments(dataset=dataset, output_dir=out, preset=preset, seed=seed, extra=flags)
    return Checkpoint.load(train(arguments)).hash


def fail_after(patch, owner, name, call, error):
    original, calls = getattr(owner, name), count(1)

    def failing(*arguments, **options):
        result = original(*arguments, **options)
        if next(calls) == call:
            raise error
        return result

    patch.setattr(owner, name, failing)


def test_a_run_killed_again_and_again_resumes_and_ends_with_the_same_weights(planted, small, tmp_path):
    command = [sys.executable, Path(__file__).with_name("killed_runs.py"), "--dataset", small, *planted.flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *killed, last = json.loads(done.stdout)
    assert [(run["code"], run["loads"]) for run in killed] == [(-signal.SIGKILL, False)] * 5, done.stderr
    # There are eight epochs of two steps. Each run redoes the epoch whose checkpoint was not whole, and no other.
    assert [run["steps"] for run in (*killed, last)] == [3, 2, 2, 14, 0, 0]
    assert Checkpoint.load(tmp_path / "killed").hash == Checkpoint.load(tmp_path / "whole").hash
    assert {*os.listdir(tmp_path / "killed")} == {*os.listdir(tmp_path / "whole")}  # noqa: PTH208


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        # It stops early, after validations without a gain.
        ("paper", [*PAPER, "--learning_rate", "0.3", "--patience", "2"]),
        # It saves and ends in the middle of an epoch.
        (
            "paper",
            [
                *PAPER,
                "--max_steps",
                "5",
                *["--save_strategy", "steps", "--eval_strategy", "steps"],
                "--save_steps",
                "2",
                "--eval_steps",
                "2",
            ],
        ),
        ("clam-sb", [*QUIET, "--num_train_epochs", "2"]),
        ("default", [*QUIET, "--num_train_epochs", "2", "--adapt_from"]),
    ],
    ids=["early stopping", "within an epoch", "a network for each task", "adapter"],
)
def test_a_run_interrupted_and_moved_after_every_checkpoint_ends_the_same(
    small, planted_model, tmp_path, monkeypatch, preset, flags
):
    flags = flags + [str(planted_model)] * (flags[-1] == "--adapt_from")
    expected, folder = fit(small, tmp_path / "whole", preset, *flags), tmp_path / "0"
    next_draw = torch.rand(1)
    for attempt in range(1, 16):
        with monkeypatch.context() as patch:
            fail_after(patch, SlideTrainer, "_save_checkpoint", 1, KeyboardInterrupt())
            try:
                found = fit(small, folder, preset, *flags)
                break
            except KeyboardInterrupt:
                folder = folder.rename(tmp_path / str(attempt))
    assert 2 < attempt < 15 and found == expected and torch.rand(1) == next_draw


def test_the_seed_decides_the_weights(small, tmp_path):
    first, again, other = (
        fit(small, tmp_path / name, "paper", *PAPER, "--max_steps", "2", seed=seed)
        for name, seed in {"first": 1, "again": 1, "other": 2}.items()
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("owner", "name", "error", "survivor"),
    [
        (SlideTrainer, "_save_checkpoint", KeyboardInterrupt(), "old"),
        (Recipe, "save", OSError(errno.ENOSPC, "No space left"), "old"),
        (files, "_move", KeyboardInterrupt(), "new"),
    ],
)
def test_overwriting_keeps_the_old_model_until_the_new_one_is_whole(
    small, planted_model, tmp_path, monkeypatch, owner, name, error, survivor
):
    folder, old = shutil.copytree(planted_model, tmp_path / "model"), Checkpoint.load(planted_model)
    (folder / "question_tokenizer/notes.txt").write_text("mine")
    run = small, folder, "max-pooling", *QUIET, "--num_train_epochs", "1", "--overwrite_output_dir"
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        fail_after(patch, owner, name, 1, error)
        fit(*run)
    left = Checkpoint.load(folder)
    assert (left.hash == old.hash) == (left.training_patients == old.training_patients) == (survivor == "old")
    assert fit(*run) != old.hash and not (folder / "tokenizer.json").exists() and not (folder / "steps").exists()
    assert (folder / "question_tokenizer/notes.txt").read_text() == "mine"


def test_steps_are_not_resumed_with_other_settings_or_processes(small, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after(patch, SlideTrainer, "_save_checkpoint", 1, KeyboardInterrupt())
        fit(small, tmp_path, "paper", *PAPER)
    with pytest.raises(FileExistsError, match="learning_rate"):
        fit(small, tmp_path, "paper", *PAPER, "--learning_rate", "0.5")
    monkeypatch.setattr("training.arguments.W2TArguments.world_size", 2)
    with pytest.raises(FileExistsError, match="number of processes"):
        fit(small, tmp_path, "paper", *PAPER)
