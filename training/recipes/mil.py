"""Trains the baselines. Tasks are fitted one after another, so each has its own best checkpoint or penalty."""

from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from training.baselines.objectives import TaskObjective
from training.baselines.ridge import cox_regression, logistic_regression
from training.readout.findings import cumulative_hazard, survival_days
from training.readout.optimise import inverse_spread
from training.recipes.base import Recipe
from training.trainer import Patient, Row
from w2t_hf.models.configuration_mil import MILConfig
from w2t_hf.models.modeling_mil import MILModel, TaskNetwork
from w2t_hf.models.modeling_slide import IGNORED
from w2t_hf.models.processing_mil import MILProcessor
from w2t_hf.models.rare_patches import mean_and_spread
from w2t_hf.tasks import Task


def outcomes(rows: list[Row]) -> tuple[Tensor, Tensor]:
    return torch.tensor([float(row["time"]) for row in rows]), torch.tensor([float(row["event"]) for row in rows])


def answer_indices(rows: list[Row], task: Task) -> Tensor:
    return torch.tensor([task.answers.index(row["answer"]) for row in rows])


class BaselineRecipe(Recipe):
    kinds = ("label", "survival")

    def build(self, **architecture: Any) -> None:
        self.train_rows, self.validation_rows = (
            list(filter(self.has_target, rows)) for rows in (self.train_rows, self.validation_rows)
        )
        self.tasks = {name: task for name, task in self.tasks.items() if self.rows_of(task, self.train_rows)}
        if not self.tasks:
            raise ValueError(f"No training patient of {self.dataset.name} has a label, or both a time and an event.")
        survival = [task for task in self.tasks.values() if task.kind == "survival"]
        days = {task.name: survival_days(self.rows_of(task, self.train_rows)) for task in survival}
        self.model = MILModel(
            MILConfig(feature_dim=self.dataset.feature_dim, survival_days=days, **architecture, **self.config_fields())
        )
        wordings = {name: task.questions for name, task in self.tasks.items()}
        self.processor = MILProcessor(wordings=wordings, **self.processor_fields())

    def has_target(self, row: Row) -> bool:
        task = self.dataset.tasks[row["task"]]
        return row["answer"] in task.answers if task.kind == "label" else None not in (row["time"], row["event"])

    @staticmethod
    def rows_of(task: Task, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["task"] == task.name]

    def fit_curve(self, task: Task, network: TaskNetwork, rows: list[Row], risks: Tensor) -> None:
        days = torch.tensor(self.model.config.survival_days[task.name], dtype=torch.float32)
        network.baseline_hazard.copy_(cumulative_hazard(*outcomes(rows), risks, days))


class LinearRecipe(BaselineRecipe):
    """The fits are convex and stop by themselves, so they need no Trainer, and learn from validation patients too."""

    def fit(self) -> tuple[MILModel, MILProcessor]:
        self.build(pooling="mean")
        everyone = self.train_rows + self.validation_rows
        means = {
            patient.rows[0]["patient_id"]: self.visible_bags([patient])[0].mean(0)
            for patient in self.patients(everyone, "Reading bags")
        }
        table = torch.stack(list(means.values()))
        self.model.standardise.mean.copy_(table.mean(0))
        self.model.standardise.scale.copy_((1 / inverse_spread(table)).nan_to_num(posinf=1))
        for task, network in zip(self.tasks.values(), self.model.networks, strict=True):
            rows = self.rows_of(task, everyone)
            inputs = self.model.standardise(torch.stack([means[row["patient_id"]] for row in rows]))
            if task.kind == "survival":
                times, strata = outcomes(rows)
                ridge = cox_regression(inputs, times, strata)
            else:
                strata = answer_indices(rows, task)
                ridge = logistic_regression(inputs, strata, len(task.answers))
            fixed = self.settings["penalty"]
            penalty, losses = (fixed, {}) if fixed > 0 else ridge.choose_penalty(strata)
            self.history[task.name] = [
                {"penalty": tried, "eval_loss": loss / len(rows)} for tried, loss in losses.items()
            ]
            weights, bias = ridge.fit(penalty)
            network.head.load_state_dict({"weight": weights.T, "bias": bias})
            if task.kind == "survival":
                self.fit_curve(task, network, rows, (inputs @ weights + bias)[:, 0])
        return self.model.eval(), self.processor


class MILRecipe(BaselineRecipe):
    def fit(self) -> tuple[MILModel, MILProcessor]:
        settings = dict(self.settings)
        batch_patches = settings.pop("batch_patches")
        clustering = {name: settings.pop(name, 0) for name in ("instance_weight", "instances")}
        if clustering["instance_weight"] and settings["pooling"] != "attention":
            raise ValueError("The instance loss ranks patches by their attention, so it needs pooling=attention.")
        if self.args.resume_from_checkpoint:
            raise ValueError("Each task has its own checkpoints. To resume, rerun without --resume_from_checkpoint.")
        self.build(**settings)
        changes = self.batch_changes(self.fit_standardisation(), batch_patches)
        self.model.to(self.args.device)
        # All are made first, so that a resumed run starts each task from the same weights.
        objectives = [TaskObjective(self.model.standardise, network, **clustering) for network in self.model.networks]
        for number, (task, objective) in enumerate(zip(self.tasks.values(), objectives, strict=True)):
            self.train_task(task, objective, stage=f"task-{number}", **changes)
            self.history[task.name] = self.history.pop(f"task-{number}")
        return self.model.eval(), self.processor

    def fit_standardisation(self) -> float:
        """Gives the mean number of patches in a bag."""
        statistics = self.read_bags(self.train_rows, lambda bag: torch.cat(mean_and_spread(bag)))
        mean, scale = statistics.patch_mean_and_scale()
        self.model.standardise.load_state_dict({"mean": mean, "scale": scale})
        return fmean(statistics.patch_counts)

    def batch_changes(self, bag_size: float, batch_patches: int) -> dict[str, float]:
        """Large bags get smaller batches, to bound the memory, and a learning rate lower by the square root."""
        wanted = self.args.per_device_train_batch_size
        size = max(1, min(wanted, int(batch_patches / bag_size)))
        rate = self.args.learning_rate * (size / wanted) ** 0.5
        return {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "learning_rate": rate}

    def train_task(self, task: Task, objective: TaskObjective, **options: Any) -> None:
        rows, network = self.rows_of(task, self.train_rows), objective.network
        # Training starts from the model that ignores the slide.
        start = {name: torch.zeros_like(value) for name, value in network.head.state_dict().items()}
        if task.kind == "label":
            start["bias"] = ((answer_indices(rows, task).bincount(minlength=len(task.answers)) + 0.5) / len(rows)).log()
        network.head.load_state_dict(start)
        collate = partial(self.collate, self.targets(task))
        self.run_trainer(objective, collate, keep=lambda row: row["task"] == task.name, **options)
        if task.kind == "survival":
            self.fit_curve(task, network, rows, self.risks(network, rows))

    def targets(self, task: Task) -> dict[str, dict[str, Tensor]]:
        """By patient, the arguments of `TaskObjective` besides the bag."""
        rows = self.rows_of(task, self.train_rows + self.validation_rows)
        if task.kind == "label":
            columns = {"labels": answer_indices(rows, task)}
        else:
            (times, events), (known_times, known_events) = map(outcomes, (rows, self.rows_of(task, self.train_rows)))
            hazards = cumulative_hazard(known_times, known_events, torch.zeros(len(known_times)), times)
            # An event by the median time of events, or none by then. For a patient censored earlier it is unknown.
            is_early = times <= known_times[known_events > 0].median()
            periods = is_early.long().masked_fill(is_early & (events == 0), IGNORED)
            columns = {"labels": events.long(), "hazards": hazards, "periods": periods}
        return {row["patient_id"]: {name: columns[name][at] for name in columns} for at, row in enumerate(rows)}

    def collate(self, targets: dict[str, dict[str, Tensor]], patients: list[Patient]) -> dict[str, Tensor]:
        features, sizes = self.visible_bags(patients)
        own = torch.utils.data.default_collate([targets[patient.rows[0]["patient_id"]] for patient in patients])
        return {"features": features, "bag_sizes": torch.tensor(sizes), **own}

    @torch.no_grad()
    def risks(self, network: TaskNetwork, rows: list[Row]) -> Tensor:
        risks = {}
        for patient in self.patients(rows, "Fitting the survival curve"):
            features, sizes = self.visible_bags([patient])
            standardised = self.model.standardise(features.to(self.model.device))
            risks[patient.rows[0]["patient_id"]] = network(standardised, sizes).item()
        return torch.tensor([risks[row["patient_id"]] for row in rows])
