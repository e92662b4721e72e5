"""Trains W2T: the decoder through the Trainer, and then the readout, if the preset has one."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from training.pretrained import load_extractor, tuned_with_lora
from training.readout.findings import survival_days
from training.readout.fitting import fit_readout
from training.recipes.base import Recipe
from training.recipes.spotter import train_spotter
from training.tokenization import train_tokenizer
from training.trainer import Patient, Row
from w2t_hf.models.configuration_w2t import W2TConfig
from w2t_hf.models.modeling_slide import median_text
from w2t_hf.models.modeling_w2t import W2TModel
from w2t_hf.models.processing_w2t import W2TProcessor, plain_question
from w2t_hf.models.readout import RARE_SHARE
from w2t_hf.tasks import Task

VOCAB_SIZE = 1536


class W2TRecipe(Recipe):
    kinds = ("label", "survival", "choice", "text")

    def fit(self) -> tuple[Any, Any]:
        self.model, self.processor = self.build()
        self.model.to(self.args.device)
        if self.model.readout is not None or self.model.encoder.config.standardise:
            statistics = self.read_bags(self.train_rows + self.validation_rows)
            mean, scale = statistics.patch_mean_and_scale()
            self.model.encoder.feature_mean.copy_(mean)
            self.model.encoder.feature_scale.copy_(scale)
        if self.model.spotter is not None:
            train_spotter(self, self.model.spotter)
        with self.tuning_extractor():
            self.run_trainer(self.model, self.collate, keep=self.is_decoder_target)
        if self.model.readout is not None and self.args.should_save:
            fit_readout(self, statistics)
        return self.model, self.processor

    def has_large_bags(self) -> bool:
        """In a small bag no patch is rare enough to be lost in the mean."""
        sample = [] if self.args.without_slides else self.train_rows[:: max(1, len(self.train_rows) // 16)]
        return any(len(self.dataset.load_bag(row["bags"]).features) * RARE_SHARE >= 1 for row in sample)

    def tuning_extractor(self) -> AbstractContextManager[None]:
        if not self.args.extractor_lora_rank:
            self.read_questions_once()
            return nullcontext()
        if self.model.extractor is None:
            raise ValueError("--extractor_lora_rank tunes a pretrained model. Name one with --text_extractor.")
        return tuned_with_lora(self.model.extractor.model, self.args.extractor_lora_rank)

    def build(self) -> tuple[W2TModel, W2TProcessor]:
        settings, extractor, question_tokenizer = self.settings, *load_extractor(self.args.text_extractor)
        days, whole_answers = self.readout_answers() if settings["readout"] else ({}, {})
        spelled = [row for row in self.train_rows if row["task"] not in whole_answers]
        texts = [row["answer"] for row in spelled]
        if extractor is None:
            wordings = [question for task in self.tasks.values() for question in task.questions]
            texts += map(plain_question, [row["question"] for row in self.train_rows] + wordings)
        every_answer = [answer for answers in whole_answers.values() for answer in answers]
        tokenizer, tokens = train_tokenizer(texts, whole_answers=every_answer, vocab_size=VOCAB_SIZE)

        config = W2TConfig(
            extractor_config=extractor and extractor.config,
            vocab_size=len(tokenizer),
            num_spots=settings["spots"] if self.has_large_bags() else 0,
            use_readout=settings["readout"],
            answer_tokens={task: [tokens[answer] for answer in answers] for task, answers in whole_answers.items()},
            survival_days=days,
            **self.transformer_fields(),
            **self.config_fields(),
        )
        model = W2TModel(config)
        if model.extractor is not None:
            model.extractor.model.load_state_dict(extractor.state_dict())
        processor = W2TProcessor(
            tokenizer,
            question_tokenizer or copy.deepcopy(tokenizer),
            wordings={name: task.questions for name, task in self.tasks.items() if task.kind in ("label", "survival")},
            routed_tasks=sorted(whole_answers),
            **self.processor_fields(),
        )
        longest = max(map(len, processor.spell([row["answer"] for row in spelled] or [""])))
        model.generation_config = GenerationConfig(
            num_beams=settings["num_beams"],
            max_new_tokens=longest + 4,
            early_stopping=settings["num_beams"] > 1,
            suppress_tokens=[config.pad_token_id, config.bos_token_id],
            **{name: getattr(config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
        )
        return model, processor

    def readout_answers(self) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
        """The days of each survival curve, and all that each label or survival task can answer."""
        days, answers = {}, {}
        for name, task in self.tasks.items():
            if task.kind == "label":
                answers[name] = task.answers
            elif task.kind == "survival":
                days[name] = survival_days([row for row in self.train_rows if row["task"] == name])
                answers[name] = [median_text(day, days[name][-1]) for day in (*days[name], None)]
        return days, answers

    @cached_property
    def readout_tasks(self) -> dict[str, Task]:
        """The tasks that the readout answers. For an adapter they are the base model's, not the dataset's."""
        config = self.model.config
        return {task["name"]: Task(**task) for task in config.tasks if task["name"] in config.answer_tokens}

    def is_decoder_target(self, row: Row) -> bool:
        """With a readout, the decoder never learns a time: most are follow-up times, not times of death."""
        return row["task"] in self.tasks and row["task"] not in self.model.config.survival_days

    def read_questions_once(self) -> None:
        """The extractor remembers what it reads, and is far quicker on all the questions together."""
        if self.model.extractor is not None:
            rows = self.train_rows + self.validation_rows
            wordings = [question for task in self.tasks.values() for question in task.questions]
            questions = sorted({*wordings, *(row["question"] for row in rows)})[:20_000]
            ids, mask, _ = self.processor.encode_texts(questions)
            self.model.extractor(ids.to(self.model.device), mask.to(self.model.device))

    def collate(self, patients: list[Patient]) -> dict[str, torch.Tensor]:
        questions, slide_index = [], []
        for slide, patient in enumerate(patients):
            for row in patient.rows:
                wordings = self.tasks[row["task"]].questions
                questions.append(patient.draws.choice(wordings) if patient.draws and wordings else row["question"])
                slide_index.append(slide)
        rows = [row for patient in patients for row in patient.rows]
        answers = self.processor.spell([row["answer"] for row in rows])
        for at, row in enumerate(rows):
            if (task := self.readout_tasks.get(row["task"])) and row["answer"] in task.answers:
                answers[at] = [self.model.config.answer_tokens[task.name][task.answers.index(row["answer"])]]
        return {
            **self.processor.encode_bags([patient.bag for patient in patients]),
            **self.processor.encode_questions(questions, slide_index, [row["task"] for row in rows]),
            **self.processor.teacher_force(answers),
        }
