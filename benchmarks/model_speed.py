"""Times W2T with random weights on 1,024-wide features, on the GPU if there is one. Each case has its own process.

python benchmarks/model_speed.py [--float32] [CASE...]
"""

import argparse
import resource
import subprocess
import sys
import time

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from transformers import BertConfig

from training.presets import PRESETS
from training.tokenization import train_tokenizer
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models import W2TModel, W2TProcessor
from w2t_hf.models.configuration_w2t import W2TConfig
from w2t_hf.models.cpu_attention import has_bfloat16

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
QUESTIONS = [f"what is the result of {subject} in the slide?" for subject in "abcdefghi"]
# Random weights never stop, so every answer is given the length of a typical real one.
ANSWER_TOKENS = 5
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}


def build(preset):
    settings = PRESETS[preset].model
    tokenizer, _ = train_tokenizer(QUESTIONS * 3)
    sizes = {name: settings[name] for name in ("hidden_size", "intermediate_size")}
    encoder = {"num_hidden_layers": settings["encoder_layers"], "standardise": settings["standardise"], **sizes}
    config = W2TConfig(
        encoder_config=encoder,
        extractor_config=BertConfig(**MINILM) if settings["readout"] else None,
        num_hidden_layers=settings["decoder_layers"],
        num_spots=settings["spots"],
        use_readout=settings["readout"],
        vocab_size=1536,
        **sizes,
    )
    config.encoder_config.bfloat16 = not OPTIONS.float32
    model = W2TModel(config).to(DEVICE)
    model.generation_config.update(num_beams=3, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
    return Checkpoint(model, W2TProcessor(tokenizer, tokenizer))


def answering(preset, patches, count, *, is_follow_up=False):
    checkpoint, bag = build(preset), torch.randn(patches, 1024)
    checkpoint.ask(bag if is_follow_up else bag[:100], [{"question": "warm up"}])

    def work():
        # A view is a new object, so the checkpoint encodes it afresh.
        checkpoint.ask(bag if is_follow_up else bag[:], [{"question": text} for text in QUESTIONS[:count]])

    return work


def training(preset, patches):
    checkpoint = build(preset)
    model = checkpoint.model.train()
    optimiser = torch.optim.Adam(
        [weight for weight in model.parameters() if weight.requires_grad], amsgrad=True, fused=True
    )
    inputs = checkpoint.processor(
        bags=torch.randn(patches, 1024), text=QUESTIONS, answers=["x" * ANSWER_TOKENS] * 9
    ).to(DEVICE)

    def work():
        optimiser.zero_grad()
        model(**inputs).loss.backward()
        optimiser.step()

    return work


CASES = {
    "paper-one-question": lambda: answering("paper", 10_000, 1),
    "paper-nine-questions": lambda: answering("paper", 10_000, 9),
    "paper-follow-up": lambda: answering("paper", 10_000, 1, is_follow_up=True),
    "paper-training": lambda: training("paper", 4096),
    "default-training": lambda: training("default", 4096),
    "default-10000": lambda: answering("default", 10_000, 9),
    "default-follow-up": lambda: answering("default", 10_000, 1, is_follow_up=True),
    "default-100000": lambda: answering("default", 100_000, 9),
    "default-200000": lambda: answering("default", 200_000, 9),
}


def seconds(work):
    """The median of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times)[1]


def operations(work):
    # PyTorch's counter knows the GPU's attention kernels, and not the CPU's.
    aten = torch.ops.aten
    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
            *shapes[:4]
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        work()
    return counter.get_total_flops()


def measure(name):
    work = CASES[name]()
    elapsed, peak = seconds(work), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    on_device = (
        "" if DEVICE.type == "cpu" else f", {torch.accelerator.max_memory_allocated() / 2**30:.2f} GB on {DEVICE}"
    )
    # Of these cases, only the paper's encoder uses bfloat16.
    is_reduced = has_bfloat16(DEVICE) and not OPTIONS.float32 and name.startswith("paper") and "follow-up" not in name
    square = torch.randn(2048, 2048, device=DEVICE, dtype=torch.bfloat16 if is_reduced else torch.float32)
    rate = 2 * 2048**3 / seconds(lambda: square @ square)
    share = operations(work) / elapsed / rate
    print(f"{name:22} {elapsed:7.3f} s, {peak:.2f} GB{on_device}, {share:.0%} of {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--float32", action="store_true", help="forgo bfloat16")
    OPTIONS = parser.parse_args()
    if len(names := OPTIONS.cases or list(CASES)) == 1:
        measure(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, __file__, name, *["--float32"] * OPTIONS.float32], check=True)
