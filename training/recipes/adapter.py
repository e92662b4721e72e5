"""Adapts a trained W2T to a new cohort: LoRA on its transformer, and a readout that starts from the old one."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model

from training.readout.fitting import fit_readout
from training.recipes.w2t import W2TRecipe
from w2t_hf.checkpoint import ADAPTER_BASE, Checkpoint
from w2t_hf.files import write_json

ADAPTED_LAYERS = r"(encoder\.)?layers\..*(_proj|feed_forward\.[14])|encoder\.projection"


class AdapterRecipe(W2TRecipe):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.args.without_slides or self.args.extractor_lora_rank or self.args.config_overrides:
            raise ValueError(
                "--adapt_from keeps the trained model's form, so it cannot take --without_slides, "
                "--extractor_lora_rank or --config_overrides."
            )
        name = str(self.args.adapt_from)
        base = Checkpoint.load(name, device=self.args.device)
        if base.model.config.model_type != "w2t" or base.is_adapter:
            raise ValueError(f"--adapt_from takes a whole W2T checkpoint, and {name} is none. Try `w2t merge` on it.")
        self.model, self.processor = base.model, base.processor
        self.processor.check_bag(self.dataset.load_bag(self.train_rows[0]["bags"]))
        for task in self.tasks.values():
            known = base.tasks.get(task.name)
            if task.kind == "survival" and known is None:
                raise ValueError(f"{name} has no survival task {task.name}, and an adapter cannot add one. Train anew.")
            if known and task.kind == "label" and (new := set(task.classes) - set(known.answers)):
                raise ValueError(
                    f"The task {task.name} has the class {min(new)!r}, which {name} lacks. "
                    "Give the task another name in this dataset, or train a new model."
                )
        self.base_name = str(Path(name).resolve()) if Path(name).exists() else name
        self.base_hash, self.base_card, self.inherited_patients = base.hash, base.card, base.training_patients

    def fit(self) -> tuple[Any, Any]:
        config = LoraConfig(
            r=self.args.lora_rank,
            lora_alpha=2 * self.args.lora_rank,
            target_modules=ADAPTED_LAYERS,
            modules_to_save=["lm_head", *["readout"] * (self.model.readout is not None)],
        )
        adapted = get_peft_model(self.model, config)
        config.base_model_name_or_path = self.base_name
        self.read_questions_once()
        self.run_trainer(adapted, self.collate, keep=self.is_decoder_target)
        if (wrapper := self.model.readout) is not None:
            statistics = self.read_bags(self.train_rows + self.validation_rows)
            if self.args.should_save:
                # The adapter's own copy is fitted, so the base model's readout stays as it was.
                self.model.readout = wrapper.modules_to_save[adapted.active_adapter]
                fit_readout(self, statistics)
                self.model.readout = wrapper
        return adapted, self.processor

    def save(self, model: Any, processor: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        processor.save_pretrained(str(folder))
        write_json(folder / ADAPTER_BASE, {"hash": self.base_hash})
