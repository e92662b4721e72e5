"""The multiple-instance baselines: a network of its own for each label or survival task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_mil import MILConfig
from .modeling_slide import Answer, Questions, SlideModel, median_text, survival_answer
from .pooling import GatedAttentionPooling, MaxPooling, MeanPooling, TransformerPooling
from .processing_slide import answer_key


class Standardiser(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.scale).to(self.mean.dtype)


class TaskNetwork(nn.Module):
    # Survival: the cumulative hazard, at each of the task's days, of a patient whose risk is zero.
    baseline_hazard: Tensor

    def __init__(self, config: MILConfig, task: Mapping[str, Any]) -> None:
        super().__init__()
        self.embed: nn.Module = nn.Identity()
        self.pool: nn.Module = MeanPooling()
        width = config.feature_dim
        if config.pooling != "mean":
            width = config.hidden_size
            self.embed = nn.Sequential(nn.Linear(config.feature_dim, width), nn.ReLU(), nn.Dropout(config.dropout))
            learnt = {"attention": GatedAttentionPooling, "transformer": TransformerPooling}
            self.pool = learnt[config.pooling](config) if config.pooling in learnt else MaxPooling()
        self.head = nn.Linear(width, len(task["classes"] + task["excluded"]) or 1)
        if task["kind"] == "survival":
            self.register_buffer("baseline_hazard", torch.zeros(len(config.survival_days[task["name"]])))

    def forward(self, standardised: Tensor, bag_sizes: list[int]) -> Tensor:
        return self.head(self.pool(self.embed(standardised), bag_sizes).slides).float()


class MILModel(SlideModel):
    config_class = MILConfig
    main_input_name = "features"

    def __init__(self, config: MILConfig) -> None:
        super().__init__(config)
        self.standardise = Standardiser(config.feature_dim)
        self.task_names = [task["name"] for task in config.tasks]
        self.networks: Any = nn.ModuleList(TaskNetwork(config, task) for task in config.tasks)
        self.post_init()

    def encode_slides(self, features: Tensor, bag_sizes: Tensor) -> dict[str, Tensor]:
        features, sizes = self.visible_bags(features, bag_sizes)
        features = self.standardise(features)
        return {name: network(features, sizes) for name, network in zip(self.task_names, self.networks, strict=True)}

    def forward(self, features: Tensor, bag_sizes: Tensor) -> dict[str, Tensor]:
        """By task, one row a slide: the logits of its classes and then its excluded answers, or a log hazard ratio."""
        return self.encode_slides(features, bag_sizes)

    @torch.no_grad()
    def answer(
        self, processor: Any, slides: dict[str, Tensor], questions: Questions, *, free_text: bool = True, **options: Any
    ) -> list[Answer | None]:
        """`free_text` changes nothing, since no text is generated."""
        if options:
            raise ValueError(f"A {self.config.preset} model generates no text, so it has no option {min(options)}.")
        return [self.answer_one(processor, slides, at, one) for at, group in enumerate(questions) for one in group]

    def answer_one(
        self, processor: Any, slides: dict[str, Tensor], slide: int, question: Mapping[str, Any]
    ) -> Answer | None:
        declared, choices = question.get("task"), question.get("choices")
        if (name := processor.task_of(question["question"], declared)) is None:
            return None
        task, logits = self.config.tasks[self.task_names.index(name)], slides[name][slide]
        labels = task["classes"] + task["excluded"]
        if choices:
            places = {answer_key(label): place for place, label in enumerate(labels)}
            labels = processor.check_choices(choices)
            # Of a dataset's closed questions it could answer a chance few, whose accuracy would compare with nothing.
            if declared not in (None, name) or not set(map(answer_key, labels)) <= set(places):
                return None
            logits = logits[[places[answer_key(label)] for label in labels]]
        elif task["kind"] == "survival":
            return self.survival(name, logits[0])
        probabilities = dict(zip(labels, logits.softmax(0).tolist(), strict=True))
        best = max(sorted(probabilities), key=probabilities.__getitem__)
        return {"answer": best, "score": probabilities[best], "probabilities": probabilities, "task": name}

    def survival(self, task: str, risk: Tensor) -> Answer:
        days, hazard = self.config.survival_days[task], self.networks[self.task_names.index(task)].baseline_hazard
        # In logarithms, so that an extreme risk times a zero hazard is still zero.
        answer = survival_answer(days, (-(hazard.log() + risk).exp()).exp(), risk)
        return {"answer": median_text(answer["median_days"], days[-1]), "task": task, **answer}
