"""A trained model with its processor, and the record of what it was trained on."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from w2t_hf.bags import Bag, Provenance, pool_bags
from w2t_hf.files import atomic_folder
from w2t_hf.tasks import Task

# It names patients, so it stays beside the weights and is never uploaded.
TRAINING_RECORD = "training_record.json"
ADAPTER_CONFIG, ADAPTER_BASE = "adapter_config.json", "adapter_base.json"
# Nothing loads without one of these, so a writer removes them first and puts them in place last.
KEYSTONES = ("config.json", ADAPTER_CONFIG)


class Checkpoint:
    """Answers questions. It keeps the last slide that it opened and encoded, so a follow-up question is quick."""

    def __init__(self, model: Any, processor: Any, folder: Path | None = None) -> None:
        self.model, self.processor, self.folder = model.eval(), processor, folder
        self.tasks = {task["name"]: Task(**task) for task in model.config.tasks}
        self.provenance = Provenance(**processor.provenance)
        self.preset: str = model.config.preset
        self._opened: tuple[Any, Any] = (None, None)
        self._encoded: tuple[Any, Any, Any] = (None, None, None)

    @classmethod
    def load(cls, path: str | Path, *, device: str | torch.device | None = None) -> "Checkpoint":
        """Open a folder or a Hub id, on the accelerator if there is one. An adapter is merged into its base model."""
        folder = find_checkpoint(path)
        from transformers import AutoModel, AutoProcessor
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        is_adapter = (folder / ADAPTER_CONFIG).is_file()
        model = _merge_adapter(folder) if is_adapter else AutoModel.from_pretrained(folder, trust_remote_code=False)
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return cls(model.to(device), processor, folder)

    @property
    def is_adapter(self) -> bool:
        return self.folder is not None and (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def card(self) -> str | None:
        if self.folder is None or not (self.folder / "README.md").is_file():
            return None
        return (self.folder / "README.md").read_text(encoding="utf-8-sig")

    def save(self, out: str | Path) -> None:
        """Write a whole checkpoint, which needs no base model, with this one's card and record of patients."""
        if self.folder is not None and self.folder.resolve() == Path(out).resolve():
            raise ValueError(f"{out} is the checkpoint itself. Name another folder.")
        if is_finished(Path(out)):
            raise FileExistsError(f"{out} already holds a model. Name a new or empty folder.")
        with atomic_folder(out, "checkpoint") as folder:
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(str(folder))
            for name in ("README.md", TRAINING_RECORD):
                if self.folder is not None and (self.folder / name).is_file():
                    shutil.copyfile(self.folder / name, folder / name)

    @cached_property
    def hash(self) -> str:
        """Identifies the weights."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:16]

    @cached_property
    def training_patients(self) -> set[str] | None:
        """The training and validation patients, or `None` when the record is absent, as it is after a download."""
        if self.folder is None or not (self.folder / TRAINING_RECORD).is_file():
            return None
        record = json.loads((self.folder / TRAINING_RECORD).read_bytes())
        inherited = record.get("inherited_patients", [])
        return None if inherited is None else {*record["patients"], *inherited}

    def open_bag(
        self,
        paths: str | Path | Sequence[str | Path],
        *,
        bag_encoder: str | None = None,
        slide_mpp: float | str | Path | None = None,
    ) -> Bag:
        """One patient's slides or bag files as one bag. A slide is embedded as the training bags were."""
        from w2t_hf.slides import open_bag

        files = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
        if missing := [file for file in files if not file.is_file()]:
            raise FileNotFoundError(f"{missing[0]} is not a file. Name a slide or a bag.")
        key = [(file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files], bag_encoder, slide_mpp
        known, bag = self._opened
        if key != known:
            options: dict[str, Any] = {
                "provenance": self.provenance,
                "bag_encoder": bag_encoder,
                "slide_mpp": slide_mpp,
            }
            bag = pool_bags([open_bag(file, **options) for file in files])
            self.processor.check_bag(bag)
            self._opened = key, bag
        return bag

    @torch.no_grad()
    def encode(self, bags: Sequence[Bag | torch.Tensor]) -> Any:
        tensors = [bag.features if isinstance(bag, Bag) else bag for bag in bags]
        # A tensor's version counts its changes in place. One that has none may have changed, and is encoded again.
        key = [
            (id(bag), tensor._version if torch.is_tensor(tensor) and not tensor.is_inference() else object())
            for bag, tensor in zip(bags, tensors, strict=True)
        ]
        known, _, slides = self._encoded
        if key != known:
            self._encoded = None, None, None
            slides = self.model.encode_slides(**self.processor.encode_bags(bags).to(self.model.device))
            # The bags are held so that no other object can take their ids.
            self._encoded = key, list(bags), slides
        return slides

    def check_questions(self, questions: Sequence[Any]) -> None:
        """Quick, so it goes before a slide is opened. An empty question asks a captioner for its caption."""
        has_captions = any(task.kind == "caption" for task in self.tasks.values())
        for question in questions:
            if question["question"] or not has_captions:
                self.processor.check_question(question)

    def answer(
        self, bags: Sequence[Bag | torch.Tensor], questions: Sequence[Sequence[Any]], **options: Any
    ) -> list[list]:
        """For each bag, the answers to its questions: dicts with `question`, and optionally `choices` and `task`.

        `free_text=False` skips generation for closed questions. Other options go to `generate`.
        """
        answers = iter(self.model.answer(self.processor, self.encode(bags), questions, **options))
        return [list(islice(answers, len(asked))) for asked in questions]

    def ask(self, bag: Bag | torch.Tensor, questions: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        """The answers for one bag. A question that this model cannot answer is an error."""
        self.check_questions(questions)
        (answers,) = self.answer([bag], [questions], **{"free_text": False} | options)
        if None in answers:
            raise ValueError(
                f"This {self.preset} model cannot answer {questions[answers.index(None)]['question']!r}. "
                f"Its tasks are: {', '.join(self.tasks)}."
            )
        return answers


def _merge_adapter(folder: Path) -> Any:
    from peft import PeftModel

    name = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    try:
        base = Checkpoint.load(name, device="cpu")
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{folder} is an adapter, and its base model {name} is not there. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to where that model is now."
        ) from error
    if base.hash != json.loads((folder / ADAPTER_BASE).read_bytes())["hash"]:
        raise ValueError(f"{folder} adapts other weights than those now in {name}. Restore them, or adapt again.")
    merged = PeftModel.from_pretrained(base.model, str(folder)).merge_and_unload()
    merged.name_or_path = str(folder)
    return merged


def is_finished(folder: Path) -> bool:
    return any((folder / name).is_file() for name in KEYSTONES)


def find_checkpoint(path: str | Path) -> Path:
    """The checkpoint's folder, downloaded first if `path` is a Hub id."""
    folder = Path(path).expanduser()
    if not folder.exists():
        missing = f"There is no checkpoint folder {path}. Check the path, or train a model with `w2t train`."
        if str(path).count("/") != 1 or folder.parent.is_dir():
            raise FileNotFoundError(missing)
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(str(path)))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{missing} The Hub has no such model that you can read, either.") from error
    if not is_finished(folder) or not (folder / "processor_config.json").is_file():
        raise ValueError(f"{path} is not a finished W2T checkpoint. If training stopped early, run it again to resume.")
    return folder
