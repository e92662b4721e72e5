"""The options of training: one dataclass, which is also the command line."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers import HfArgumentParser, TrainingArguments

from training.presets import PRESETS, find_preset
from w2t_hf.processes import my_cores

# They change where results go or how fast they come, not what they are, so a run may resume with other values.
_INCIDENTAL = (
    *("dataset", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "threads", "run_name", "local_rank"),
    *("push_to_hub", "hub_", "logging_", "log_", "report_to", "disable_tqdm", "dataloader_", "use_cpu", "ddp_"),
)


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class W2TArguments(TrainingArguments):
    """`TrainingArguments`, in which a batch size counts patients, each with all their questions."""

    dataset: str = option("wsi-vqa", "A dataset's folder or Hub id.")
    preset: str = option("default", f"One of: {', '.join(PRESETS)}.")
    config_overrides: str = option("", "Changes to the preset's model, such as hidden_size=256,dropout=0.2.")
    text_extractor: str = option("scratch", "scratch, pubmedbert, bioclinicalbert, or any encoder's Hub id or folder.")
    extractor_lora_rank: int = option(0, "Tune the text extractor with LoRA of this rank. 0 keeps it frozen.")
    adapt_from: str | None = option(None, "A trained W2T to adapt to this dataset. The result is a LoRA adapter.")
    lora_rank: int = option(8, "The rank of the adapter that --adapt_from trains.")
    without_slides: bool = option(False, "Train a control that sees a blank slide.")
    amsgrad: bool = option(False, "Use Adam with AMSGrad and coupled weight decay, as the paper does.")
    least_steps: int = option(0, "On a small dataset, add epochs until training has this many steps.")
    patience: int = option(0, "Stop after this many validations without a gain. 0 never stops early.")
    threads: int = option(0, "CPU threads for each process. 0 shares out every core.")
    overwrite_output_dir: bool = option(False, "Replace a model or a run of other settings in output_dir.")

    def __post_init__(self) -> None:
        if not self.output_dir:
            raise ValueError("Name the folder for the checkpoint with --output_dir.")
        if not torch.accelerator.is_available():
            self.use_cpu = True
        super().__post_init__()

    @property
    def model_settings(self) -> dict[str, Any]:
        settings = dict(find_preset(self.preset).model)
        for change in filter(None, self.config_overrides.split(",")):
            name, _, text = (part.strip() for part in change.partition("="))
            if name not in settings:
                raise ValueError(f"The {self.preset} preset has no setting {name}. It has: {', '.join(settings)}.")
            kind = type(settings[name])
            try:
                settings[name] = text if kind is str else kind(json.loads(text.lower()))
            except (ValueError, TypeError):
                raise ValueError(f"--config_overrides: {name} takes a {kind.__name__}, not {text!r}.") from None
        return settings

    def decisive_settings(self) -> dict[str, Any]:
        """Everything that decides the weights."""
        settings = {name: value for name, value in self.to_dict().items() if not name.startswith(_INCIDENTAL)}
        return json.loads(json.dumps(settings | {"model": self.model_settings}, default=str))

    def use_cores(self) -> None:
        # `accelerate launch` asks for one thread unless it was told otherwise.
        is_limited = "ACCELERATE_MIXED_PRECISION" in _LAUNCH_ENVIRONMENT and os.environ.get("OMP_NUM_THREADS") == "1"
        if self.threads or is_limited:
            torch.set_num_threads(self.threads or my_cores())


_LAUNCH_ENVIRONMENT = set(os.environ)
_DEFAULTS = {
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "logging_strategy": "epoch",
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "remove_unused_columns": False,
    # Otherwise the last batch of an epoch repeats slides to fill every process.
    "dataloader_drop_last": True,
    "dataloader_pin_memory": torch.cuda.is_available(),
    "ddp_find_unused_parameters": False,
    "ddp_broadcast_buffers": False,
}


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. `w2t train --help` lists the options.")


def parse_arguments(flags: Sequence[str] | None = None) -> W2TArguments:
    flags = list(sys.argv[1:] if flags is None else flags)
    chooser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    chooser.add_argument("--preset", default="default")
    parser = _Parser(
        W2TArguments, prog="w2t train", allow_abbrev=False, usage="%(prog)s --dataset NAME --output_dir DIR"
    )
    parser.set_defaults(**_DEFAULTS | find_preset(chooser.parse_known_args(flags)[0].preset).training)
    arguments, unknown = parser.parse_args_into_dataclasses(
        flags, return_remaining_strings=True, look_for_args_file=False
    )
    if unknown:
        parser.error(f"Training has no option {unknown[0]}")
    _ = arguments.model_settings
    return arguments


def training_arguments(
    *,
    dataset: str | os.PathLike,
    output_dir: str | os.PathLike,
    preset: str = "default",
    seed: int = 42,
    without_slides: bool = False,
    extra: Sequence[str] = (),
) -> W2TArguments:
    """`extra` holds further flags of `w2t train`."""
    given = {
        "dataset": dataset,
        "output_dir": output_dir,
        "preset": preset,
        "seed": seed,
        "without_slides": without_slides,
    }
    return parse_arguments([*(f"--{name}={value}" for name, value in given.items()), *extra])
