"""Two CPU processes under `accelerate launch`, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dataset_builder.folder import open_dataset
from w2t_hf import Checkpoint

PRESETS = pytest.mark.parametrize("preset", ["default", "clam-sb"])


@pytest.fixture(scope="module")
def launches(shared_folder, small, free_port):
    def launch(folder):
        port = free_port()
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        # Its own HF_HOME, so that the user's accelerate configuration plays no part.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(folder / "home"), "OMP_WAIT_POLICY": "passive"}
        for name, flags in {"one": "", "two": f"--multi_gpu --num_processes 2 --main_process_port {port}"}.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", "accelerate.commands.launch", *flags.split()]
            command += [Path(__file__).with_name("launched.py"), small]
            done = subprocess.run(command, cwd=folder / name, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-5000:]

    return shared_folder("launches", launch)


def records(launches, preset):
    return [torch.load(launches / name / f"{preset}-{rank}.pt") for name, rank in [("one", 0), ("two", 0), ("two", 1)]]


@PRESETS
def test_two_processes_have_the_gradients_of_one_at_every_step(launches, preset):
    alone, first, second = (record["gradients"] for record in records(launches, preset))
    assert len(alone) >= 4 and all(gradient.norm() > 0.01 for gradient in alone)
    torch.testing.assert_close(first, alone, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(second, first, atol=0, rtol=0)


@PRESETS
def test_validation_counts_each_question_once(launches, preset):
    alone, first, second = records(launches, preset)
    assert len({patient for patient, _ in alone["asked"][0]}) == 5
    for whole, one, other in zip(alone["asked"], first["asked"], second["asked"], strict=True):
        assert one and other and sorted(one + other) == sorted(set(whole))
    assert first["losses"] == second["losses"] == pytest.approx(alone["losses"], rel=1e-4)


@PRESETS
def test_the_checkpoint_of_two_processes_answers_as_that_of_one(launches, small, preset):
    bag = open_dataset(small).load_bag("bags/P0029.safetensors")
    alone, shared = (
        Checkpoint.load(launches / name / preset).ask(bag, [{"question": "What is the marker?"}])[0]
        for name in ("one", "two")
    )
    assert shared["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-3)
    assert shared["probabilities"]["Positive"] != pytest.approx(0.5, abs=0.005)


def test_evaluation_answers_each_question_once(launches, small):
    asked = [(row["patient_id"], row["question"]) for row in open_dataset(small).rows("test")]
    lines = map(json.loads, (launches / "two/report/predictions.jsonl").read_text().splitlines())
    assert [(line["patient_id"], line["question"]) for line in lines] == asked
    alone, shared = (json.loads((launches / name / "report/metrics.json").read_text()) for name in ("one", "two"))
    assert shared["choice_accuracy"] == alone["choice_accuracy"] and shared["choice_accuracy"]["n"] == 14
    assert "not been evaluated" in (launches / "two/default/README.md").read_text()


def test_a_plain_launch_uses_every_core_and_several_processes_share_them(launches):
    cores = len(os.sched_getaffinity(0))
    assert [record["threads"] for record in records(launches, "default")] == [cores, *[max(1, cores // 2)] * 2]
