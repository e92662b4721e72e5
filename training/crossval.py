"""`w2t crossval`: trains and scores presets on patient-level folds, and resumes by fold."""

import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dataset_builder.folder import SlideDataset, open_dataset
from dataset_builder.lexicon import Lexicon
from training.presets import find_preset
from training.scoring.answering import OWN_SLIDES, answer_rows, swap_controls
from training.scoring.captions import add_caption_systems, diagnosis_reader
from training.scoring.controls import fitted_controls
from training.scoring.folds import assign_folds
from training.scoring.results import write_predictions, write_results
from training.scoring.study import Row, Study, System
from w2t_hf import processes
from w2t_hf.files import check_folder, claim_folder, write_json
from w2t_hf.tables import column_key

FORMAT_VERSION = 1
_KIND = "cross-validation"
# Given to training, these would override what cross-validation sets for each fold.
_OWN_FLAGS = {"output_dir", "push_to_hub", "resume_from_checkpoint"}


@dataclass(frozen=True)
class _Variant:
    """What is trained on every fold. `full` adds free text and the swap controls to its answers."""

    preset: str
    seed: int
    without_slides: bool = False
    full: bool = False

    @property
    def folder(self) -> Path:
        return Path("runs", self.preset + "-without-slides" * self.without_slides, f"seed-{self.seed}")


def crossval(
    dataset: str | Path | SlideDataset,
    *,
    out: str | Path,
    folds: str | Path | None = None,
    group_by: str | None = None,
    num_folds: int = 5,
    presets: Sequence[str] = ("default",),
    seeds: Sequence[int] = (42,),
    without_slides: bool = False,
    only_folds: Sequence[int | str] = (),
    quick: bool = False,
    meteor: bool = True,
    lexicon: str | Path | None = None,
    diagnoses: str | Path | None = None,
    extra: Sequence[str] = (),
) -> dict[str, Any]:
    """Fill `out`, and return the content of its metrics.json. Processes other than the main one return {}.

    The first preset is the model: it gets the controls, and the others are compared with it.
    `extra` holds further flags of `w2t train`.
    """
    if clash := [flag for flag in extra if flag.startswith("--") and column_key(flag.split("=")[0]) in _OWN_FLAGS]:
        raise ValueError(f"{clash[0]} does not apply to cross-validation, whose models stay under --out. Remove it.")
    data = dataset if isinstance(dataset, SlideDataset) else open_dataset(dataset)
    entities, (main, *others), seeds = Lexicon.load(lexicon), dict.fromkeys(presets), list(dict.fromkeys(seeds))
    reader = diagnosis_reader(data, diagnoses)
    everyone, notes = assign_folds(data, table=folds, group_by=group_by, count=num_folds)
    names = sorted({row["fold"] for row in everyone}, key=lambda name: str(name).zfill(9))
    if unknown := set(map(str, only_folds)) - set(map(str, names)):
        raise ValueError(f"There is no fold {min(unknown)}. The folds are: {', '.join(map(str, names))}.")
    chosen = [name for name in names if not only_folds or str(name) in map(str, only_folds)]
    runner = _Runner(data, everyone, chosen, check_folder(out, _KIND), list(extra))

    model = [_Variant(main, seed, full=not quick) for seed in seeds]
    blind = [_Variant(main, seed, without_slides=True) for seed in seeds if without_slides]
    compared = {preset: [_Variant(preset, seed) for seed in seeds] for preset in others}
    runs = runner.run([*model, *blind, *(variant for group in compared.values() for variant in group)])
    if not processes.is_main():
        return {}

    def system(variants: list[_Variant]) -> list[Any]:
        return [runs[variant][OWN_SLIDES] for variant in variants]

    rows = runner.rows
    controls: dict[str, System] = fitted_controls(rows, data.tasks, everyone)
    controls |= swap_controls(rows, [runs[variant] for variant in model])
    controls["without_slides"] = system(blind) or "Pass --without-slides to train it."
    if len(chosen) < len(names):
        notes.append(f"Only {len(chosen)} of the {len(names)} folds ran: {', '.join(map(str, chosen))}.")
    about = {
        "model": main,
        "dataset": data.name,
        "fingerprint": data.fingerprint,
        "synthetic": data.synthetic,
        "design": f"{len(names)}-fold cross-validation" + (f" grouped by {group_by}" if group_by else ""),
        "folds": chosen,
        "training_flags": list(extra),
        "notes": notes,
    }
    rivals: dict[str, System] = {preset: system(variants) for preset, variants in compared.items()}
    study = Study(rows, data.tasks, system(model), controls, about, rivals, seeds)
    study = add_caption_systems(study, data, everyone, reader)
    for variant, run in runs.items():
        write_predictions(
            runner.out / variant.folder / "predictions.jsonl", rows, run[OWN_SLIDES], synthetic=data.synthetic
        )
    write_predictions(runner.out / "predictions.jsonl", rows, study.model[0], synthetic=data.synthetic)
    return write_results(study, runner.out, lexicon=entities, meteor=meteor and not quick)


class _Runner:
    """Keeps each fold's answers beside its checkpoint, with the settings that produced them."""

    def __init__(self, data: SlideDataset, everyone: list[Row], folds: list[Any], out: Path, extra: list[str]) -> None:
        self.data, self.everyone, self.folds, self.out, self.extra = data, everyone, folds, out, extra
        self.rows = [row for fold in folds for row in everyone if row["fold"] == fold]
        membership = json.dumps({row["patient_id"]: row["fold"] for row in everyone}, sort_keys=True)
        self._shared_settings = {
            "format version": FORMAT_VERSION,
            "dataset": data.fingerprint,
            "folds": hashlib.sha256(membership.encode()).hexdigest(),
            "training flags": extra,
        }

    def run(self, variants: list[_Variant]) -> dict[_Variant, dict[str, list[Any]]]:
        """Each variant's answers to `rows`. Every setting is checked before anything is trained."""
        done = {(variant, fold): self._stored(variant, fold) for variant in variants for fold in self.folds}
        pending = {job: self._arguments(*job) for job, answers in done.items() if not answers}
        processes.wait_for_everyone()
        if processes.is_main():
            claim_folder(self.out, _KIND)
        for number, ((variant, fold), arguments) in enumerate(pending.items(), 1):
            if processes.is_main():
                print(f"[{number}/{len(pending)}] {self._folder(variant, fold)}", file=sys.stderr, flush=True)
            done[variant, fold] = self._train_and_answer(variant, fold, arguments)
        runs = {}
        for variant in variants:
            parts = [done[variant, fold] for fold in self.folds]
            # Folds from a full run and from a quick one share only some systems.
            shared = [name for name in parts[0] if all(name in part for part in parts)]
            runs[variant] = {name: [answer for part in parts for answer in part[name]] for name in shared}
        return runs

    def _folder(self, variant: _Variant, fold: Any) -> Path:
        return self.out / variant.folder / f"fold-{fold}"

    def _settings(self, variant: _Variant) -> dict[str, Any]:
        # A preset's definition can change between releases.
        definition = json.dumps(asdict(find_preset(variant.preset)), sort_keys=True, default=str)
        return self._shared_settings | {"preset's definition": definition}

    def _stored(self, variant: _Variant, fold: Any) -> dict[str, list[Any]]:
        settings = self._settings(variant)
        if not (path := self._folder(variant, fold) / "answers.json").exists():
            return {}
        stored = json.loads(path.read_bytes())
        if changed := [name for name, value in settings.items() if stored["settings"].get(name) != value]:
            flags = " ".join(stored["settings"].get("training flags", [])) or "none"
            raise ValueError(
                f"{path.parent} holds results that differ from this run in their {' and '.join(changed)} "
                f"(their training flags: {flags}). Repeat those settings to resume, or name a new --out folder."
            )
        return stored["answers"] if stored["full"] or not variant.full else {}

    def _arguments(self, variant: _Variant, fold: Any) -> Any:
        from training.arguments import training_arguments

        return training_arguments(
            dataset=str(self.data.root),
            output_dir=str(self._folder(variant, fold) / "model"),
            preset=variant.preset,
            seed=variant.seed,
            without_slides=variant.without_slides,
            extra=self.extra,
        )

    def _train_and_answer(self, variant: _Variant, fold: Any, arguments: Any) -> dict[str, list[Any]]:
        from training.train import train
        from w2t_hf.checkpoint import Checkpoint

        path = train(arguments, train_rows=[row for row in self.everyone if row["fold"] != fold])
        processes.wait_for_everyone()
        held_out = [row for row in self.rows if row["fold"] == fold]
        checkpoint = Checkpoint.load(path)
        if seen := (checkpoint.training_patients or set()) & {row["patient_id"] for row in held_out}:
            raise ValueError(
                f"The model given to --adapt_from was trained on {len(seen):,} patients of fold {fold}, such as "
                f"{min(seen)}. Give --folds a table without them."
            )
        answers = answer_rows(checkpoint, self.data, held_out, full=variant.full)
        if processes.is_main():
            record = {"settings": self._settings(variant), "full": variant.full, "answers": answers}
            write_json(self._folder(variant, fold) / "answers.json", record)
        return answers
