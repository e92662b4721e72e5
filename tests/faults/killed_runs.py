"""usage: killed_runs.py FLAGS... Trains `whole`, and trains `killed` through one SIGKILL after another.

Each killed run is a fork, so the libraries are imported once. It prints what each run did, as JSON.
"""

import gc
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch

from training.arguments import parse_arguments
from training.recipes import w2t
from training.train import train
from training.trainer import SlideTrainer
from w2t_hf import files
from w2t_hf.checkpoint import is_finished


def cut_short(path):
    os.truncate(path, Path(path).stat().st_size // 2)


# After which call of which function a run dies, and the file that it leaves half written.
KILLS = [
    (SlideTrainer, "training_step", 3, None),
    (torch, "save", 2, lambda _, path: cut_short(path)),
    (SlideTrainer, "_save_checkpoint", 1, lambda trainer, *_: cut_short(newest_state(trainer))),
    (w2t.W2TRecipe, "save", 1, lambda *arguments: cut_short(arguments[-1] / "model.safetensors")),
    (files, "_move", 6, None),
]


def newest_state(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}", "trainer_state.json")


def after(owner, name, action):
    original, calls = getattr(owner, name), count(1)

    def wrapped(*arguments, **options):
        result = original(*arguments, **options)
        action(next(calls), arguments)
        return result

    setattr(owner, name, wrapped)


def run(folder, owner=None, name=None, call=None, damage=None):
    steps = Path("steps.txt")
    steps.write_text("0")
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return {"code": code, "steps": int(steps.read_text()), "loads": is_finished(Path(folder))}

    def die(number, arguments):
        if number == call:
            if damage:
                damage(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

    after(SlideTrainer, "training_step", lambda number, _: steps.write_text(str(number)))
    if owner:
        after(owner, name, die)
    train(parse_arguments([*sys.argv[1:], "--output_dir", folder]))
    os._exit(0)


if __name__ == "__main__":
    gc.freeze()
    train(parse_arguments([*sys.argv[1:], "--output_dir", "whole"]))
    print(json.dumps([*(run("killed", *kill) for kill in KILLS), run("killed")]))
