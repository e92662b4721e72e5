"""`transformers.Trainer` over batches of patients, whose bags are read from disk as they are needed."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from dataset_builder.folder import SlideDataset, group_by_patient
from w2t_hf.bags import Bag
from w2t_hf.models.modeling_slide import IGNORED

Row = dict[str, Any]
REMEMBERED_BAG_BYTES = 256 * 2**20


@dataclass
class Patient:
    bag: Bag
    rows: list[Row]
    # Set in training. It depends on the seed, epoch and patient alone, so a resumed or shared run draws the same.
    draws: random.Random | None = None


Collate = Callable[[list[Patient]], Any]


class Patients(torch.utils.data.Dataset):
    """One item per patient. Bags are kept in memory only up to a fixed size, which small cohorts fit."""

    def __init__(self, dataset: SlideDataset, rows: list[Row], *, seed: int | None = None) -> None:
        self.dataset, self.groups, self.seed, self.epoch = dataset, list(group_by_patient(rows).values()), seed, 0
        self.bags: dict[int, Bag] = {}
        self.room = REMEMBERED_BAG_BYTES

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Patient:
        rows = self.groups[index]
        if (bag := self.bags.get(index)) is None:
            bag = self.dataset.load_bag(rows[0]["bags"])
            if bag.features.nbytes <= self.room:
                self.bags[index], self.room = bag, self.room - bag.features.nbytes
        draws = None if self.seed is None else random.Random(f"{self.seed} {self.epoch} {index}")
        return Patient(bag, rows, draws)


class _ShareEpoch(TrainerCallback):
    def __init__(self, patients: Patients) -> None:
        self.patients = patients

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.patients.epoch = int((state.epoch or 0) + 1e-6)


class _FindBestCheckpoint(TrainerCallback):
    """A resumed state holds the path as it was typed, which is wrong from another directory or after a move."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (best := Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")).is_dir():
            state.best_model_checkpoint = str(best)


class SlideTrainer(Trainer):
    """The model's `forward` takes a collated batch with `labels`, and returns its mean loss over those not IGNORED."""

    def __init__(self, **options: Any) -> None:
        # One process uses one GPU. DataParallel would cut the packed patches in the middle of a slide.
        options["args"]._n_gpu = min(options["args"].n_gpu, 1)
        super().__init__(**options)
        self.add_callback(_ShareEpoch(self.train_dataset))
        self.add_callback(_FindBestCheckpoint)
        # Labels are already aligned with their inputs, so every one of them counts.
        self._loss_shifts_labels = False

    def create_optimizer(self, *args: Any, **options: Any) -> torch.optim.Optimizer:
        if self.optimizer is None and self.args.amsgrad:  # type: ignore[has-type]
            learnt = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            rates = {"lr": self.args.learning_rate, "weight_decay": self.args.weight_decay}
            self.optimizer = torch.optim.Adam(learnt, **rates, amsgrad=True, fused=True)
        return super().create_optimizer(*args, **options)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        # The stock loop does this only if steps remain, but the next stage draws its first weights from this state.
        self._load_rng_state(resume_from_checkpoint)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        # The stock loop takes further steps when it resumes a run that had already stopped.
        stoppers = [one for one in self.callback_handler.callbacks if isinstance(one, EarlyStoppingCallback)]
        has_stopped = any(one.early_stopping_patience_counter >= one.early_stopping_patience for one in stoppers)
        if not has_stopped and self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **options)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # The state is written next, and says that every process's part is whole.
        self.accelerator.wait_for_everyone()

    @torch.no_grad()
    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """The validation loss. Each patient counts once: the stock loop would repeat some to even out the processes."""
        patients, arguments = eval_dataset or self.eval_dataset, self.args
        mine = torch.arange(len(patients))[arguments.process_index :: arguments.world_size]
        totals = torch.zeros(2, dtype=torch.float64)
        self.model.eval()
        for indices in mine.split(arguments.per_device_eval_batch_size) if len(mine) else ():
            batch = self._prepare_inputs(self.data_collator([patients[index] for index in indices.tolist()]))
            count = int((batch["labels"] != IGNORED).sum())
            totals += torch.tensor([self.model(**batch).loss.item() * count, count])
        loss, count = self.accelerator.reduce(totals.float().to(arguments.device), "sum").tolist()
        metrics = {f"{metric_key_prefix}_loss": loss / max(count, 1)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(arguments, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics


def last_whole_checkpoint(folder: Path) -> str | None:
    """The Trainer writes its state last, so a checkpoint whose state cannot be read was cut short."""
    for checkpoint in reversed(sort_checkpoints(output_dir=str(folder)) if folder.is_dir() else []):
        try:
            json.loads((Path(checkpoint) / TRAINER_STATE_NAME).read_bytes())
        except (OSError, ValueError):
            continue
        return checkpoint
    return None
