"""The readout: short, strongly regularised paths from the slide and the question straight to the scores.

A few hundred patients cannot teach a decoder what they teach a linear model. So the slide is also summarised, a linear
map turns the summary into findings, and these join the decoder's scores. Training fits all of this by convex methods,
so the weights are buffers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from .configuration_w2t import W2TConfig
from .rare_patches import SPREAD_FLOOR, Whitening, mean_and_spread
from .terms import BUCKETS_PER_KIND, QUESTION_BUCKETS, TermKind

# A summary is these views, each as wide as a patch, and then the logarithm of the number of patches.
VIEWS = ("mean", "spread", "peak", "rare")
RARE_SHARE = 1 / 400
# Findings that no task names: the slide's size, then the main axes along which slides differ.
GENERAL_FINDINGS = 17
SLIDE_TERMS = 4096
KNOWN_QUESTIONS = 2048
NOVELTY_AXES = 64


class _Summary(torch.autograd.Function):
    """The gradient is written out, in pieces: autograd would build a bag-sized tensor several times for each view."""

    @staticmethod
    def forward(context: Any, bag: Tensor) -> Tensor:
        mean, spread = mean_and_spread(bag)
        oddness, peak = Whitening.of(bag, mean, spread).oddness(bag), bag.amax(0)
        # Ties are all kept, so that the order of the patches cannot matter.
        is_rare = oddness >= oddness.topk(max(1, round(len(bag) * RARE_SHARE))).values[-1] * (1 - 1e-5)
        context.save_for_backward(bag, mean, spread, peak, is_rare)
        return torch.cat([mean, spread, peak, bag[is_rare].mean(0) - mean, mean.new_tensor([len(bag)]).log()])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        bag, mean, spread, peak, is_rare = context.saved_tensors
        by_mean, by_spread, by_peak, by_rare = gradients[0][:-1].chunk(len(VIEWS))
        slope = (by_spread / spread + SPREAD_FLOOR * (by_spread / spread).mean()) / len(bag)
        offset = (by_mean - by_rare) / len(bag) - slope * mean
        by_peak = by_peak / sum((piece == peak).sum(0) for piece in bag.split(512))
        gradient = torch.empty_like(bag)
        for piece, out in zip(bag.split(512), gradient.split(512), strict=True):
            torch.addcmul(offset, piece, slope, out=out).addcmul_(piece == peak, by_peak)
        gradient[is_rare] += by_rare / is_rare.sum()
        return gradient


def summarise(bag: Tensor) -> Tensor:
    """One vector for a bag. The rare view is the mean of its least typical patches."""
    with torch.autocast(bag.device.type, enabled=False):
        return _Summary.apply(bag.float())


@dataclass
class Options:
    """Options of several questions. Terms are flat, and `term_option` says whose each one is."""

    question_index: Tensor
    meanings: Tensor
    term_ids: Tensor
    term_values: Tensor
    term_option: Tensor

    def sum_terms(self, per_term: Tensor) -> Tensor:
        return per_term.new_zeros(len(self.question_index)).index_add(0, self.term_option, per_term)

    def meaning_scores(self, question_meanings: Tensor, weight: Tensor) -> Tensor:
        wanted = pad(question_meanings, (0, 1), value=1.0) @ weight
        return (wanted.index_select(0, self.question_index) * self.meanings).sum(1)


class Readout(nn.Module):
    summary_mean: Tensor
    finding_weight: Tensor
    finding_scale: Tensor
    finding_bias: Tensor
    baseline_hazard: Tensor
    task_blend: Tensor
    route_meaning: Tensor
    route_terms: Tensor
    option_terms: Tensor
    option_meaning: Tensor
    slide_term_ids: Tensor
    slide_term_weight: Tensor
    option_blend: Tensor
    known_questions: Tensor
    least_familiarity: Tensor
    novelty_mean: Tensor
    novelty_scale: Tensor
    novelty_axes: Tensor
    most_novelty: Tensor

    def __init__(self, config: W2TConfig) -> None:
        super().__init__()
        # Sorted, as config.json is.
        self.tasks = sorted(config.answer_tokens)
        self.survival_days = config.survival_days
        # A label task has one finding per answer; a survival task has one, its risk.
        self.columns: dict[str, slice] = {}
        findings = GENERAL_FINDINGS
        for task, tokens in sorted(config.answer_tokens.items()):
            self.columns[task] = slice(findings, findings + (1 if task in self.survival_days else len(tokens)))
            findings = self.columns[task].stop
        features, meaning, routes = config.encoder_config.feature_dim, config.meaning_size, len(self.tasks) + 1
        shapes = {
            "summary_mean": (len(VIEWS) * features + 1,),
            "finding_weight": (len(VIEWS) * features + 1, findings),
            "finding_scale": (findings,),
            "finding_bias": (findings,),
            "baseline_hazard": (len(self.tasks), max(map(len, self.survival_days.values()), default=0)),
            "task_blend": (len(self.tasks), 2),
            "route_meaning": (meaning + 1, routes),
            "route_terms": (QUESTION_BUCKETS, routes),
            "option_terms": (len(TermKind) * BUCKETS_PER_KIND,),
            "option_meaning": (meaning + 1, meaning),
            "slide_term_weight": (SLIDE_TERMS, findings),
            "option_blend": (2,),
            "known_questions": (KNOWN_QUESTIONS, meaning),
            "least_familiarity": (),
            "novelty_mean": (features,),
            "novelty_scale": (features,),
            "novelty_axes": (features, NOVELTY_AXES),
            "most_novelty": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("slide_term_ids", torch.full((SLIDE_TERMS,), -1))

    def forward(self, summaries: Tensor) -> Tensor:
        """The slides' findings. A task's bias is left to `task_scores`, so that its findings stay centred."""
        bias = pad(self.finding_bias[:GENERAL_FINDINGS], (0, len(self.finding_bias) - GENERAL_FINDINGS))
        return (summaries - self.summary_mean) @ self.finding_weight.float() + bias

    def task_scores(self, task: str, findings: Tensor) -> Tensor:
        """A label's logits, or the logarithm of the hazard ratio."""
        columns = self.columns[task]
        return findings[..., columns] * self.finding_scale[columns] + self.finding_bias[columns]

    def survival_curves(self, task: str, findings: Tensor) -> Tensor:
        hazard = self.baseline_hazard[self.tasks.index(task), : len(self.survival_days[task])]
        return (-hazard * self.task_scores(task, findings).exp()).exp()

    def route_scores(self, meanings: Tensor, terms: Tensor) -> Tensor:
        """How well each question matches each task. The last column stands for no task."""
        by_words = embedding_bag(terms, self.route_terms.float(), mode="sum", padding_idx=0)
        return pad(meanings, (0, 1), value=1.0) @ self.route_meaning.float() + by_words

    def wording_scores(self, options: Options, question_meanings: Tensor) -> Tensor:
        """How likely each option is before the slide is seen."""
        by_terms = options.sum_terms(self.option_terms[options.term_ids] * options.term_values)
        return by_terms + options.meaning_scores(question_meanings, self.option_meaning.float())

    def evidence_scores(self, options: Options, question_findings: Tensor) -> Tensor:
        """What the slide adds: a few terms, such as a grade's number, each follow some findings."""
        rows = torch.searchsorted(self.slide_term_ids, options.term_ids).clamp(max=SLIDE_TERMS - 1)
        follows = self.slide_term_ids[rows] == options.term_ids
        owners = options.term_option[follows]
        evidence = (self.slide_term_weight[rows[follows]] * question_findings[options.question_index[owners]]).sum(1)
        return evidence.new_zeros(len(options.question_index)).index_add(0, owners, evidence)

    def familiarity(self, meanings: Tensor) -> Tensor:
        return (meanings @ self.known_questions.float().T).amax(1)

    def novelty(self, summaries: Tensor) -> Tensor:
        """A shrunken Mahalanobis distance of each slide's mean from the training slides'."""
        standard = (summaries[:, : len(self.novelty_mean)] - self.novelty_mean) * self.novelty_scale
        return standard.square().sum(1) - (standard @ self.novelty_axes.float()).square().sum(1)
