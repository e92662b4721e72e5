"""The CUDA path. Mixed precision is also tried on the CPU, which finds mistakes of type though not of device."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from training.arguments import training_arguments
from training.train import train
from w2t_hf import Checkpoint

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
QUESTIONS = [
    {"question": "What is the marker?"},
    {"question": "What is the survival time?"},
    {"question": "What is the grade?", "choices": ["grade 1", "grade 2", "grade 3"]},
]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def numbers(answers):
    return [value for answer in answers for value in (*answer.get("probabilities", {}).values(), answer.get("risk", 0))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["default", "abmil"])
def test_training_in_bfloat16_learns_and_saves_float32(planted, tmp_path, preset, device):
    flags = (
        planted.flags
        if preset == "default"
        else ["--disable_tqdm", "true", "--learning_rate", "0.01", "--least_steps", "0"]
    )
    flags = [
        *flags,
        "--num_train_epochs",
        "8" if preset == "abmil" else "2",
        "--bf16",
        "true",
        "--use_cpu",
        str(device == "cpu"),
    ]
    arguments = training_arguments(dataset=planted.dataset.root, output_dir=tmp_path, preset=preset, extra=flags)
    checkpoint = Checkpoint.load(train(arguments), device=device)
    assert arguments.device.type == device and checkpoint.model.dtype == torch.float32
    rows = [row for row in planted.dataset.rows("test") if row["task"] == "marker"]
    answers = checkpoint.answer([planted.dataset.load_bag(row["bags"]) for row in rows], [[row] for row in rows])
    assert sum(answer["answer"] == row["answer"] for (answer,), row in zip(answers, rows, strict=True)) > 0.8 * len(
        rows
    )


@needs_cuda
def test_answers_on_cuda_are_the_cpus(planted, planted_model):
    cpu, cuda = (Checkpoint.load(planted_model, device=device) for device in ("cpu", "cuda"))
    for row in planted.dataset.rows("test")[::16]:
        expected, found = (one.ask(planted.dataset.load_bag(row["bags"]), QUESTIONS) for one in (cpu, cuda))
        assert [answer["answer"] for answer in found] == [answer["answer"] for answer in expected]
        assert numbers(found) == pytest.approx(numbers(expected), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_ragged_bags_need_only_fused_attention_and_answer_as_they_do_alone(planted_model, device):
    checkpoint, random = Checkpoint.load(planted_model, device=device), torch.Generator().manual_seed(0)
    bags = [torch.randn(size, 16, generator=random) for size in (1, 3000, 17)]
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        together = checkpoint.answer(bags, [QUESTIONS] * 3, free_text=False)
    for bag, answers in zip(bags, together, strict=True):
        assert numbers(answers) == pytest.approx(numbers(checkpoint.ask(bag, QUESTIONS)), abs=1e-3)


@needs_cuda
def test_small_bags_beside_a_large_one_are_not_padded(planted_model):
    checkpoint = Checkpoint.load(planted_model, device="cuda")

    def peak(sizes):
        features = torch.randn(sum(sizes), 16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.no_grad():
            checkpoint.model.encode_slides(features, torch.tensor(sizes))
        return torch.cuda.max_memory_allocated() - before

    assert peak([200_000, *[10] * 15]) < 1.2 * peak([200_000])
