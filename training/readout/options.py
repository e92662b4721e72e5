"""Fits the scores of options: first from their wording alone, then what the slide's findings add."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from training.readout.optimise import minimise
from w2t_hf.models.readout import SLIDE_TERMS, Options
from w2t_hf.models.terms import BUCKETS_PER_KIND, TermKind

# How freely the meanings' three parts may be fitted: question by option, option alone, and their cosine.
PRODUCT_FREEDOM, OPTION_FREEDOM, COSINE_FREEDOM = 1.2, 1.0, 2.0
# For the kinds of term that may follow the slide: the fewest options that must hold one, and its group-lasso penalty.
SLIDE_KINDS = {TermKind.WORD: (10, 2.5), TermKind.WORD_PAIR: (20, 6.0)}


@dataclass
class ClosedQuestions:
    options: Options
    meanings: Tensor
    findings: Tensor
    # (questions, most options): which places hold an option, and each question's right place.
    is_option: Tensor
    right: Tensor

    def by_question(self, scores: Tensor) -> Tensor:
        return torch.full(self.is_option.shape, -1e4).masked_scatter(self.is_option, scores)

    def loss(self, scores: Tensor, chosen: Tensor) -> Tensor:
        return cross_entropy(self.by_question(scores)[chosen], self.right[chosen], reduction="sum")


def fit_wording(readout: Any, closed: ClosedQuestions, chosen: Tensor) -> None:
    """A ridge-penalised conditional logit, added to what the readout already knows."""
    known = readout.wording_scores(closed.options, closed.meanings)
    terms, places = closed.options.term_ids.unique(return_inverse=True)
    width, centre = closed.meanings.shape[1], closed.meanings.mean(0)

    def meaning_weight(product: Tensor, alone: Tensor, cosine: Tensor) -> Tensor:
        by_question = PRODUCT_FREEDOM * product + COSINE_FREEDOM * cosine * torch.eye(width)
        return torch.cat([by_question, (OPTION_FREEDOM * alone - PRODUCT_FREEDOM * centre @ product)[None]])

    def loss(by_term: Tensor, *meaning: Tensor) -> Tensor:
        scores = known + closed.options.sum_terms(by_term.index_select(0, places) * closed.options.term_values)
        scores = scores + closed.options.meaning_scores(closed.meanings, meaning_weight(*meaning))
        return closed.loss(scores, chosen) + sum(weight.square().sum() for weight in (by_term, *meaning)) / 2

    by_term, *meaning = minimise(loss, terms.shape, (width, width), (width,), (), steps=25)
    readout.option_terms[terms] += by_term
    readout.option_meaning += meaning_weight(*meaning)


def fit_evidence(readout: Any, closed: ClosedQuestions, chosen: Tensor, freedom: float) -> None:
    """Few terms have to do with the slide, so a group lasso picks them. A plain ridge would add noise to all."""
    options = closed.options
    terms, places, counts = options.term_ids.unique(return_inverse=True, return_counts=True)
    penalties = torch.zeros(len(terms))
    for kind, (fewest, penalty) in SLIDE_KINDS.items():
        penalties[(terms // BUCKETS_PER_KIND == kind) & (counts >= fewest)] = penalty
    eligible = (counts * (penalties > 0)).topk(min(SLIDE_TERMS, int((penalties > 0).sum()))).indices.sort().values
    if not len(eligible):
        return
    is_used = torch.isin(places, eligible)
    rows, owners = torch.searchsorted(eligible, places[is_used]), options.term_option[is_used]
    findings = freedom * closed.findings[options.question_index[owners]]
    wording = readout.wording_scores(options, closed.meanings)
    used = replace(options, term_option=owners)

    def loss(weight: Tensor) -> Tensor:
        scores = wording + used.sum_terms((weight.index_select(0, rows) * findings).sum(1))
        lasso = penalties[eligible] @ (weight.square().sum(1) + 1e-4).sqrt()
        return closed.loss(scores, chosen) + lasso + weight.square().sum()

    (weight,) = minimise(loss, (len(eligible), findings.shape[1]))
    spare = SLIDE_TERMS - len(eligible)
    readout.slide_term_ids.copy_(pad(terms[eligible], (spare, 0), value=-1))
    readout.slide_term_weight.copy_(pad(freedom * weight, (0, 0, spare, 0)))
