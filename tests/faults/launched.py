"""usage: accelerate launch launched.py DATASET. It runs train.py, and records what each process saw.

The global batch is 8 however many processes share it, and dropout is off. Several are interrupted once, and resume.
"""

import gc
import os
import runpy
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from training.evaluation import evaluate_checkpoint
from training.recipes.w2t import W2TRecipe
from training.trainer import SlideTrainer

DATASET, PROCESSES = sys.argv[1], int(os.environ.get("WORLD_SIZE", 1))
MODELS = {"clam-sb": "dropout=0", "default": "hidden_size=32,intermediate_size=32,dropout=0,input_dropout=0"}
clip, evaluate, run_trainer = SlideTrainer._clip_grad_norm, SlideTrainer.evaluate, W2TRecipe.run_trainer
save = SlideTrainer._save_checkpoint


def record_gradients(trainer, model):
    seen["gradients"].append(torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None]))
    return clip(trainer, model)


def save_and_stop_once(trainer, *arguments):
    save(trainer, *arguments)
    if PROCESSES > 1 and len(seen["losses"]) == 1:
        raise KeyboardInterrupt


def record_validation(trainer, *arguments, **options):
    collate, asked = trainer.data_collator, []

    def counting(patients):
        asked.extend((row["patient_id"], row["question"]) for patient in patients for row in patient.rows)
        return collate(patients)

    trainer.data_collator = counting
    metrics = evaluate(trainer, *arguments, **options)
    trainer.data_collator = collate
    seen["asked"].append(asked)
    seen["losses"].append(metrics["eval_loss"])
    return metrics


def outlast_the_collectives(recipe, *arguments, **options):
    """As on a large cohort, the main process's lone work takes longer than the Trainer's collectives would wait."""
    run_trainer(recipe, *arguments, **options)
    if PROCESSES > 1:
        distributed.set_timeout(timedelta(seconds=1))
        time.sleep(2 * (distributed.get_rank() == 0))


SlideTrainer._clip_grad_norm, SlideTrainer.evaluate = record_gradients, record_validation
W2TRecipe.run_trainer, SlideTrainer._save_checkpoint = outlast_the_collectives, save_and_stop_once
gc.freeze()
for preset, overrides in MODELS.items():
    seen = {"gradients": [], "asked": [], "losses": []}
    flags = f"--preset {preset} --output_dir {preset} --config_overrides {overrides} --text_extractor scratch"
    flags += " --use_cpu true --disable_tqdm true --least_steps 0 --num_train_epochs 2 --optim sgd"
    flags += f" --learning_rate 0.1 --per_device_train_batch_size {8 // PROCESSES}"
    sys.argv = ["train.py", "--dataset", DATASET, *flags.split()]
    script = str(Path(__file__).parents[2] / "train.py")
    with suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
    runpy.run_path(script, run_name="__main__")
    torch.save(seen | {"threads": torch.get_num_threads()}, f"{preset}-{os.environ.get('RANK', 0)}.pt")
evaluate_checkpoint("default", DATASET, out="report", meteor=False)
