"""What every recipe shares: the cohort, the settings, and running the Trainer."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm
from transformers import EarlyStoppingCallback, PrinterCallback, ProgressCallback

from dataset_builder.folder import SlideDataset, group_by_patient
from training.arguments import W2TArguments
from training.statistics import SlideStatistics
from training.trainer import Collate, Patient, Patients, Row, SlideTrainer, last_whole_checkpoint
from w2t_hf import processes
from w2t_hf.models.configuration_slide import BagEncoderConfig
from w2t_hf.models.readout import summarise

STEPS_FOLDER = "steps"


class Recipe(ABC):
    # The kinds of task that it learns from.
    kinds: tuple[str, ...]
    model: Any
    processor: Any
    # The patients that a model it starts from has seen, or None where that is unknown.
    inherited_patients: Set[str] | None = frozenset()
    # The hash of that model's weights, and its card.
    base_hash: str | None = None
    base_card: str | None = None

    def __init__(self, args: W2TArguments, dataset: SlideDataset, train: list[Row], validation: list[Row]) -> None:
        self.args, self.dataset, self.settings = args, dataset, args.model_settings
        self.train_rows, self.validation_rows = (
            [row for row in rows if dataset.tasks[row["task"]].kind in self.kinds] for rows in (train, validation)
        )
        if not self.train_rows:
            raise ValueError(
                f"The {args.preset} preset learns from {', '.join(self.kinds)} tasks, and the training patients of "
                f"{dataset.name} have none. Its tasks are: {', '.join(dataset.tasks)}. Choose another --preset."
            )
        seen = {row["task"] for row in self.train_rows}
        self.tasks = {name: task for name, task in dataset.tasks.items() if name in seen}
        # Each stage's logged losses.
        self.history: dict[str, list[dict[str, float]]] = {}

    @abstractmethod
    def fit(self) -> tuple[Any, Any]:
        """The trained model and its processor. Every process calls it; only the main one's result is saved."""

    def save(self, model: Any, processor: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        processor.save_pretrained(str(folder))

    def config_fields(self) -> dict[str, Any]:
        """The fields of `SlideModelConfig`."""
        tasks = [asdict(task) for task in self.tasks.values()]
        return {"preset": self.args.preset, "tasks": tasks, "without_slides": self.args.without_slides}

    def transformer_fields(self) -> dict[str, Any]:
        """The configuration of a bag encoder and a decoder of one width, from the preset's settings."""
        settings = self.settings
        sizes = {name: settings[name] for name in ("hidden_size", "intermediate_size", "dropout")}
        sizes["num_attention_heads"] = settings["heads"]
        encoder = BagEncoderConfig(
            feature_dim=self.dataset.feature_dim,
            num_hidden_layers=settings["encoder_layers"],
            input_dropout=settings["input_dropout"],
            standardise=settings.get("standardise", True),
            bfloat16=settings["bfloat16"],
            **sizes,
        )
        return {"encoder_config": encoder, "num_hidden_layers": settings["decoder_layers"], **sizes}

    def processor_fields(self) -> dict[str, Any]:
        """The fields of `SlideProcessor`."""
        return {"feature_dim": self.dataset.feature_dim, "provenance": asdict(self.dataset.provenance)}

    def patients(self, rows: list[Row], doing: str) -> Iterator[Patient]:
        """One pass over the patients of `rows`, with progress."""
        is_quiet = self.args.disable_tqdm or not self.args.should_save
        for own in tqdm(group_by_patient(rows).values(), doing, unit="patient", leave=False, disable=is_quiet or None):
            yield Patient(self.dataset.load_bag(own[0]["bags"]), own)

    def visible_bags(self, patients: list[Patient]) -> tuple[Tensor, list[int]]:
        return self.model.visible_bags(**self.processor.encode_bags([patient.bag for patient in patients]))

    def read_bags(self, rows: list[Row], summary: Callable[[Tensor], Tensor] = summarise) -> SlideStatistics:
        """Every process must call it. They share out the patients, and each gets the whole result."""
        groups = group_by_patient(rows)
        mine = [own[0] for own in processes.my_share(list(groups.values()))]
        read = [
            (patient.rows[0]["patient_id"], summary(self.visible_bags([patient])[0]), len(patient.bag.features))
            for patient in self.patients(mine, "Reading bags")
        ]
        found = {name: (vector, count) for name, vector, count in processes.gather(read)}
        summaries, counts = {name: found[name][0] for name in groups}, [found[name][1] for name in groups]
        return SlideStatistics(summaries, counts, self.dataset.feature_dim)

    def run_trainer(
        self, model: Any, collate: Collate, *, stage: str = "model", keep: Callable[[Row], bool] = bool, **changes: Any
    ) -> None:
        """Train `model` in place on the rows to `keep`, or resume doing so. `changes` alter this stage's arguments."""
        training = Patients(self.dataset, list(filter(keep, self.train_rows)), seed=self.args.seed)
        validation = Patients(self.dataset, list(filter(keep, self.validation_rows)))
        if not len(training):
            return
        args: Any = copy.copy(self.args)
        folder = Path(args.output_dir, STEPS_FOLDER, stage)
        vars(args).update(changes, output_dir=str(folder), restore_callback_states_from_checkpoint=True)
        # Only the finished model is pushed, and the Trainer would pickle the token into every step's checkpoint.
        args.push_to_hub, args.hub_token = False, None
        if len(training) < args.world_size:
            raise ValueError(f"{len(training)} patients cannot be shared among {args.world_size} processes.")
        args.per_device_train_batch_size = min(args.per_device_train_batch_size, len(training) // args.world_size)
        batches = len(training) // (args.per_device_train_batch_size * args.world_size)
        steps = math.ceil(batches / args.gradient_accumulation_steps)
        if args.least_steps > steps * args.num_train_epochs:
            validations, args.num_train_epochs = args.num_train_epochs, math.ceil(args.least_steps / steps)
            # Epochs this short are not each worth a validation and a checkpoint.
            args.eval_strategy = args.save_strategy = args.logging_strategy = "steps"
            args.eval_steps = args.save_steps = args.logging_steps = steps * math.ceil(
                args.num_train_epochs / validations
            )
        if not len(validation):
            args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
        # An earlier stage may have kept one process for far longer than the Trainer would wait.
        processes.wait_for_everyone()
        trainer = SlideTrainer(
            model=model,
            args=args,
            data_collator=collate,
            train_dataset=training,
            eval_dataset=validation,
            callbacks=[EarlyStoppingCallback(args.patience)] if args.patience and len(validation) else [],
        )
        if args.disable_tqdm:
            trainer.remove_callback(PrinterCallback)
        else:
            trainer.remove_callback(ProgressCallback)
            trainer.add_callback(_Progress)
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or last_whole_checkpoint(folder))
        self.history[stage] = trainer.state.log_history
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()


class _Progress(ProgressCallback):
    """The progress bar, with the losses beside it and not printed between its lines."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and "eval_loss" in logs:
            self.training_bar.set_postfix_str(f"validation loss {logs['eval_loss']:.3f}")
