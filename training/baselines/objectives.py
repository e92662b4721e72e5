"""What the Trainer minimises for one task of a multiple-instance model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot, softplus
from transformers.modeling_outputs import SequenceClassifierOutput

from w2t_hf.models.modeling_mil import Standardiser, TaskNetwork
from w2t_hf.models.modeling_slide import IGNORED
from w2t_hf.models.pooling import slide_of_patch


def survival_loss(risks: Tensor, events: Tensor, hazards: Tensor) -> Tensor:
    """The negative log-likelihood of proportional hazards, given the baseline's cumulative hazard at each last contact.

    Unlike Cox's partial likelihood it needs no other patient, so it holds for a batch of one large slide.
    """
    return (hazards * risks.exp() - events * risks).mean()


def instance_loss(margins: Tensor, attention: Tensor, bag_sizes: list[int], classes: Tensor, count: int) -> Tensor:
    """CLAM's clustering loss (Lu et al., 2021), for classes that exclude each other. `margins` is (patches, classes).

    A slide's `count` most attended patches are evidence for its class and against every other, and its `count` least
    attended are no evidence for its class. A bag too small for both gives half of its patches to each.
    """
    slide, sizes = slide_of_patch(bag_sizes, margins.device), classes.new_tensor(bag_sizes)
    order = attention.argsort(descending=True)
    order = order[slide[order].argsort(stable=True)]
    rank = torch.arange(len(slide), device=slide.device) - (sizes.cumsum(0) - sizes)[slide]
    taken = ((sizes // 2).clamp(max=count) * (classes != IGNORED))[slide]
    is_top, is_bottom = (rank < taken)[:, None], (rank >= sizes[slide] - taken)[:, None]
    is_own = one_hot(classes.clamp(min=0), margins.shape[1]).bool()[slide]
    # With two clusters, the smooth top-1 SVM loss at a margin and temperature of one comes to this.
    losses = softplus(1 - torch.where(is_top & is_own, 1, -1) * margins[order])
    weights = torch.where(is_own, (is_top | is_bottom) / 2, is_top) / taken.clamp(min=1)[:, None]
    return (losses * weights).sum() / margins.shape[1] / len(bag_sizes)


class TaskObjective(nn.Module):
    """One task's network with its loss. The instance classifiers serve training alone, so no checkpoint keeps them."""

    def __init__(
        self, standardise: Standardiser, network: TaskNetwork, *, instance_weight: float, instances: int
    ) -> None:
        super().__init__()
        self.standardise, self.network = standardise, network
        self.instance_weight, self.instances = instance_weight, instances
        if instance_weight:
            self.clusters = nn.Linear(network.head.in_features, max(network.head.out_features, 2))

    def forward(
        self,
        features: Tensor,
        bag_sizes: Tensor,
        labels: Tensor,
        hazards: Tensor | None = None,
        periods: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """In survival, `labels` are the events, and `periods` stand in for classes in the instance loss."""
        sizes = bag_sizes.tolist()
        patches = self.network.embed(self.standardise(features))
        pooled = self.network.pool(patches, sizes)
        logits = self.network.head(pooled.slides).float()
        loss = cross_entropy(logits, labels) if hazards is None else survival_loss(logits[:, 0], labels, hazards)
        # The best checkpoint is chosen by the slide's loss alone.
        if self.instance_weight and self.training:
            classes = labels if periods is None else periods
            clustering = instance_loss(self.clusters(patches).float(), pooled.attention, sizes, classes, self.instances)
            loss = (1 - self.instance_weight) * loss + self.instance_weight * clustering
        return SequenceClassifierOutput(loss=loss, logits=logits)
