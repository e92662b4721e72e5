"""`transformers.Trainer` over batches of patients, whose bags are read from disk as they are needed."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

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


class SlideTrainer(Trainer):
    """The model's `forward` takes a collated batch with `labels`, and returns its mean loss over those not IGNORED."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_callback(_ShareEpoch(self.train_dataset))
        # Labels are already aligned with their inputs, so every one of them counts.
        self._loss_shifts_labels = False

    def create_optimizer(self, *args: Any, **options: Any) -> torch.optim.Optimizer:
        if self.optimizer is None and self.args.amsgrad:  # type: ignore[has-type]
            learnt = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            rates = {"lr": self.args.learning_rate, "weight_decay": self.args.weight_decay}
            self.optimizer = torch.optim.Adam(learnt, **rates, amsgrad=True, fused=True)
        return super().create_optimizer(*args, **options)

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
