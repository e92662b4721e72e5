"""The one number that stands for an answer, as a differentiable function of an encoded slide."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from w2t_hf.models.answering_w2t import candidate_scores, read_questions
from w2t_hf.models.processing_slide import answer_key

Question = Mapping[str, Any]


def answer_score(model: Any, processor: Any, slides: Any, question: Question, answer: str) -> Tensor:
    """The log-odds of a label or option, the log hazard ratio of survival, or the log-likelihood of free text."""
    if (score := _SCORES.get(model.config.model_type)) is None:
        raise ValueError(f"A {model.config.model_type} model has no heatmaps. Ask without one.")
    return score(model, processor, slides, question, answer)


def _w2t_score(model: Any, processor: Any, slides: Any, question: Question, answer: str) -> Tensor:
    context, (task,) = read_questions(model, processor, slides, [[question]])
    if task and task["name"] in model.config.survival_days and not question.get("choices"):
        return model.readout.task_scores(task["name"], context.findings[0])[0]
    candidates, logits = candidate_scores(model, processor, context, [question], [task]).get(0, ([], None))
    if logits is not None and answer in candidates:
        return _log_odds(logits, candidates.index(answer))
    spelled = _spell(model, processor, answer)
    return model.log_likelihoods(context, torch.zeros(1, dtype=torch.long, device=model.device), **spelled)[0]


def _mil_score(model: Any, processor: Any, slides: Any, question: Question, answer: str) -> Tensor:
    name = processor.task_of(question["question"], question.get("task"))
    task, logits = model.config.tasks[model.task_names.index(name)], slides[name][0]
    if task["kind"] == "survival":
        return logits[0]
    labels = task["classes"] + task["excluded"]
    offered: Sequence[str] = processor.check_choices(question.get("choices") or labels)
    keys = [answer_key(label) for label in labels]
    return _log_odds(logits[[keys.index(answer_key(label)) for label in offered]], offered.index(answer))


def _caption_score(model: Any, processor: Any, slides: Any, question: Question, answer: str) -> Tensor:
    spelled = _spell(model, processor, answer)
    return -model(**spelled, slide_embeddings=slides.embeddings, num_items_in_batch=1).loss


def _spell(model: Any, processor: Any, text: str) -> dict[str, Tensor]:
    return {name: ids.to(model.device) for name, ids in processor.teacher_force(processor.spell([text])).items()}


def _log_odds(logits: Tensor, chosen: int) -> Tensor:
    """Unlike a probability, it keeps its slope when the model is sure."""
    others = torch.cat([logits[:chosen], logits[chosen + 1 :]])
    return logits[chosen] - others.logsumexp(0) if len(others) else logits.new_zeros(())


_SCORES = {"w2t": _w2t_score, "w2t_mil": _mil_score, "w2t_captioner": _caption_score}
