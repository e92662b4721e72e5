"""Turns W2T's scores and tokens into answers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .modeling_slide import Answer, Questions, survival_answer
from .processing_slide import answer_key

UNFAMILIAR_QUESTION = "The question is unlike any in training."
UNFAMILIAR_SLIDE = "The slide is unlike any in training."


def answer_questions(
    model: Any, processor: Any, slides: Any, questions: Questions, *, free_text: bool = True, **generation: Any
) -> list[Answer]:
    """An open question's answer is what `generate` gives; a closed one's is its most probable option."""
    asked = [question for group in questions for question in group]
    if not asked:
        return []
    context, tasks = read_questions(model, processor, slides, questions)
    scores = candidate_scores(model, processor, context, asked, tasks)
    wanted = [index for index, question in enumerate(asked) if free_text or not question.get("choices")]
    generated = generate(model, processor, context, wanted, **generation)

    answers = []
    for index, (question, task) in enumerate(zip(asked, tasks, strict=True)):
        text, likelihood = generated.get(index, (None, None))
        answer: Answer = {"answer": text, "score": likelihood}
        if index in scores:
            candidates, logits = scores[index]
            probabilities = dict(zip(candidates, logits.softmax(0).tolist(), strict=True))
            if question.get("choices"):
                # Sorted, so that a tie does not go to whichever option came first.
                answer["answer"] = max(sorted(probabilities), key=probabilities.__getitem__)
            answer |= {"score": probabilities.get(answer["answer"], likelihood), "probabilities": probabilities}
        if question.get("choices"):
            answer["generated"] = text
        elif task is not None:
            answer["task"] = task["name"]
            if task["kind"] == "survival":
                answer |= survival(model, context, index, task["name"], text or "")
        answers.append({key: value for key, value in answer.items() if value is not None or key == "median_days"})
    if model.readout is not None:
        for answer, reasons in zip(answers, out_of_scope(model.readout, context), strict=True):
            answer["out_of_scope"] = reasons
    return answers


def read_questions(model: Any, processor: Any, slides: Any, questions: Questions) -> tuple[Any, list[dict | None]]:
    """The context of the questions, slide after slide, and the label or survival task that each one asks."""
    asked = [question for group in questions for question in group]
    names = [processor.task_of(question["question"], question.get("task")) for question in asked]
    slide_index = [slide for slide, group in enumerate(questions) for _ in group]
    inputs = processor.encode_questions([question["question"] for question in asked], slide_index, names)
    context = model.read_questions(slides, **inputs.to(model.device))
    if context.routes is not None:
        routed = [model.readout.tasks[route] if route >= 0 else None for route in context.routes.tolist()]
        names = [name or guess for name, guess in zip(names, routed, strict=True)]
    table = {task["name"]: task for task in model.config.tasks}
    return context, [table.get(name) for name in names]


def candidate_scores(
    model: Any, processor: Any, context: Any, asked: Sequence[Mapping[str, Any]], tasks: Sequence[dict | None]
) -> dict[int, tuple[list[str], Tensor]]:
    """The options of each closed question, or the answers of its label task, with their differentiable logits."""
    by_token: dict[int, tuple[list[str], list[int]]] = {}
    spelled: dict[int, list[str]] = {}
    for index, (question, task) in enumerate(zip(asked, tasks, strict=True)):
        labels = task["classes"] + task["excluded"] if task else []
        candidates = processor.check_choices(question["choices"]) if question.get("choices") else labels
        places = {answer_key(label): place for place, label in enumerate(labels)}
        if not candidates:
            continue
        # Options that are a task's own labels get the task's probabilities, so both forms of a question agree.
        if task and task["name"] in model.config.answer_tokens and set(map(answer_key, candidates)) <= set(places):
            by_token[index] = candidates, [places[answer_key(candidate)] for candidate in candidates]
        else:
            spelled[index] = candidates

    scores = {}
    if by_token:
        rows = torch.tensor(list(by_token), device=model.device)
        starts = torch.full((len(rows), 1), model.config.bos_token_id, device=model.device)
        logits = model(starts, context=context, question_index=rows).logits[:, 0]
        for row, (index, (candidates, chosen)) in zip(logits, by_token.items(), strict=True):
            tokens = model.config.answer_tokens[model.readout.tasks[context.routes[index]]]
            scores[index] = candidates, row[tokens][chosen]
    if spelled:
        encoded = processor.encode_options([question["question"] for question in asked], spelled).to(model.device)
        groups = model.option_scores(context, encoded).split([len(options) for options in spelled.values()])
        scores |= {index: (spelled[index], group) for index, group in zip(spelled, groups, strict=True)}
    return scores


def generate(model: Any, processor: Any, context: Any, wanted: list[int], **options: Any) -> dict[int, tuple]:
    """Each wanted question's text, and the decoder's probability of it."""
    if not wanted:
        return {}
    if options.get("num_return_sequences", 1) != 1:
        raise ValueError("A question has one answer here. For num_return_sequences, call model.generate.")
    rows = torch.tensor(wanted, device=model.device)
    starts = torch.full((len(rows), 1), model.config.bos_token_id, device=model.device)
    options |= {"return_dict_in_generate": True, "output_logits": True}
    output = model.generate(starts, context=context, question_index=rows, **options)
    steps = model.compute_transition_scores(output.sequences, output.logits, output.get("beam_indices"), True)
    is_end = output.sequences[:, 1:] == model.config.eos_token_id
    likelihoods = steps.masked_fill(is_end.cumsum(1) > is_end, 0).sum(1).exp().tolist()
    texts = processor.batch_decode(output.sequences, skip_special_tokens=True)
    return dict(zip(wanted, zip(texts, likelihoods, strict=True), strict=True))


def survival(model: Any, context: Any, index: int, task: str, text: str) -> Answer:
    if task not in model.config.survival_days:
        # The paper's model writes a number of days, so a longer time is a lower risk.
        number = re.search(r"\d+(\.\d+)?", text)
        return {"risk": -float(number[0]) if number else None}
    days, findings = model.config.survival_days[task], context.findings[index]
    alive, risk = model.readout.survival_curves(task, findings), model.readout.task_scores(task, findings)
    return {"score": None, **survival_answer(days, alive, risk)}


def out_of_scope(readout: Any, context: Any) -> list[list[str]]:
    odd_questions = (context.routes < 0) & (readout.familiarity(context.meanings) < readout.least_familiarity)
    odd_slides = (readout.novelty(context.slides.summaries) > readout.most_novelty)[context.slide_index]
    return [
        [UNFAMILIAR_QUESTION] * question + [UNFAMILIAR_SLIDE] * slide
        for question, slide in zip(odd_questions.tolist(), odd_slides.tolist(), strict=True)
    ]
