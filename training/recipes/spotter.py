"""Trains W2T's spotter on its own, before the decoder.

A decoder that sees every patch learns the training slides by heart before it finds the few patches that matter. So the
spotter first learns to predict the dataset's recurring answers through one linear layer, which has no such way out.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.modeling_outputs import SequenceClassifierOutput

from training.readout.topics import topics_of
from training.recipes.base import Recipe
from training.trainer import Patient, Row
from w2t_hf.models.rare_patches import Spotter

FEWEST_ANSWERS, MOST_ANSWERS = 5, 512


class SpotterProbe(nn.Module):
    accepts_loss_kwargs = True

    def __init__(self, spotter: Spotter, topic_of_answer: Tensor) -> None:
        super().__init__()
        self.spotter, self.topic_of_answer = spotter, topic_of_answer
        self.head = nn.Linear(spotter.directions.out_features, len(topic_of_answer))

    def forward(
        self, bags: list[Tensor], slide_index: Tensor, labels: Tensor, num_items_in_batch: Any = None, **_: Any
    ) -> SequenceClassifierOutput:
        topics = self.topic_of_answer.to(labels.device)
        logits = self.head(self.spotter(bags))[slide_index].masked_fill(topics != topics[labels, None], -1e4)
        loss = cross_entropy(logits, labels, reduction="sum") / (num_items_in_batch or len(labels))
        return SequenceClassifierOutput(loss=loss)


def train_spotter(recipe: Recipe, spotter: Spotter) -> None:
    def answers_of(row: Row) -> list[tuple[Hashable, str]]:
        return [(topic, row["answer"]) for topic in topics_of(row, recipe.dataset.tasks[row["task"]].kind)]

    counts = Counter(answer for row in recipe.train_rows for answer in answers_of(row))
    answers = [answer for answer, count in counts.most_common(MOST_ANSWERS) if count >= FEWEST_ANSWERS]
    places = {answer: place for place, answer in enumerate(answers)}
    topics = {topic: place for place, (topic, _) in enumerate(answers)}

    def labels_of(row: Row) -> list[int]:
        return [places[answer] for answer in answers_of(row) if answer in places]

    def collate(patients: list[Patient]) -> dict[str, Any]:
        known = [(at, label) for at, patient in enumerate(patients) for row in patient.rows for label in labels_of(row)]
        slide_index, labels = torch.tensor(known).T
        return {"bags": [patient.bag.features for patient in patients], "slide_index": slide_index, "labels": labels}

    if answers:
        recipe.run_trainer(
            SpotterProbe(spotter, torch.tensor([topics[topic] for topic, _ in answers])),
            collate,
            stage="spotter",
            keep=lambda row: bool(labels_of(row)),
            learning_rate=0.02,
            weight_decay=0.0,
            num_train_epochs=min(recipe.args.num_train_epochs, 3),
            least_steps=2 * recipe.args.least_steps,
        )
    spotter.requires_grad_(False)
