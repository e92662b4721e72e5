"""Trains the captioner: first its slide embeddings, and then the decoder that writes from them."""

import math
from collections import Counter
from copy import deepcopy
from itertools import chain
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutput

from training.frozen_states import FrozenStates
from training.pretrained import load_extractor, load_language_model, tuned_with_lora
from training.readout.optimise import minimise
from training.recipes.base import Recipe
from training.recipes.captioner_matching import fit_embedder
from training.tokenization import train_tokenizer
from training.trainer import Patient
from w2t_hf.models.configuration_captioner import CaptionerConfig
from w2t_hf.models.decoding_captioner import CaptionDecoder
from w2t_hf.models.modeling_captioner import CaptionerModel
from w2t_hf.models.modeling_slide import IGNORED
from w2t_hf.models.processing_captioner import CaptionerProcessor

SCRATCH_VOCAB_SIZE = 4096
CAPTIONS_FOR_SCALE = 128
# The prior standard deviation of a weight from the slide to a token.
EVIDENCE_SPREAD = 2.5
STYLE = (
    "no_repeat_words",
    "repeat_penalty",
    "reuse_penalty",
    "early_end_penalty",
    "caution",
    "opening_caution",
    "language_dropout",
    "language_weight",
)
# Every token is taken to have been used again this often, so that none costs infinitely much.
PRIOR_REUSES = 0.3


class CaptionerRecipe(Recipe):
    kinds = ("caption",)

    def fit(self) -> tuple[Any, Any]:
        self.build()
        self.model.to(self.args.device)
        fit_embedder(self)
        self.fit_decoder()
        return self.model.eval(), self.processor

    def build(self) -> None:
        settings = self.settings
        if self.args.extractor_lora_rank:
            raise ValueError("The captioner's text encoder is frozen. Its language model takes the setting lora_rank.")
        if settings["lora_rank"] and settings["language_model"] == "scratch":
            raise ValueError("lora_rank tunes a pretrained model. Name one with the setting language_model.")
        language, tokenizer = load_language_model(settings["language_model"])
        extractor, encoder_tokenizer = load_extractor(self.args.text_extractor)
        if tokenizer is None:
            tokenizer, _ = train_tokenizer((row["answer"] for row in self.train_rows), vocab_size=SCRATCH_VOCAB_SIZE)
        # A processor cannot save one tokenizer under two names.
        self.processor = CaptionerProcessor(
            tokenizer, encoder_tokenizer or deepcopy(tokenizer), **self.processor_fields()
        )
        self.spell_captions(limit=getattr(language and language.config, "max_position_embeddings", math.inf))
        counts, lengths = self.count_written_tokens(), [len(self.spelled[row["answer"]]) for row in self.train_rows]

        config = CaptionerConfig(
            extractor_config=extractor and extractor.config,
            language_config=language and language.config,
            vocab_size=len(tokenizer),
            written_tokens=len(counts),
            **{name: settings[name] for name in ("embedding_size", "opening_tokens", *STYLE)},
            typical_tokens=int(median(lengths)),
            **self.transformer_fields(),
            **self.config_fields(),
        )
        self.model = CaptionerModel(config)
        if extractor is not None:
            self.model.extractor.model.load_state_dict(extractor.state_dict())
        if language is not None:
            self.model.language_model.load_state_dict(language.state_dict())
        self.describe_tokens(counts)
        end = tokenizer.eos_token_id
        self.model.generation_config = GenerationConfig(
            num_beams=settings["num_beams"],
            max_new_tokens=max(lengths),
            bos_token_id=self.processor.start_token_id,
            eos_token_id=end,
            pad_token_id=end,
        )

    def spell_captions(self, *, limit: float) -> None:
        owners = {row["answer"]: row["patient_id"] for row in self.train_rows + self.validation_rows}
        self.spelled = dict(zip(owners, self.processor.spell(list(owners)), strict=True))
        caption, ids = max(self.spelled.items(), key=lambda entry: len(entry[1]))
        if len(ids) > limit:
            raise ValueError(
                f"The caption of {owners[caption]} has {len(ids):,} tokens, and the language model reads {limit:,}. "
                "Shorten it, as `w2t dataset clean-captions` does, or name another language_model."
            )

    def count_written_tokens(self) -> dict[int, int]:
        """How often each token occurs. One that a single patient has, such as part of a name, is never written."""
        end = self.processor.tokenizer.eos_token_id
        uses = [
            (row["patient_id"], token) for row in self.train_rows for token in [*self.spelled[row["answer"]][1:], end]
        ]
        patients, counts = (Counter(token for _, token in pairs) for pairs in (set(uses), uses))
        if len(shared := sorted(token for token, count in patients.items() if count > 1)) < 2:
            raise ValueError("No two training patients' captions share a word. The captioner needs more patients.")
        return {token: counts[token] for token in shared}

    @torch.no_grad()
    def describe_tokens(self, counts: dict[int, int]) -> None:
        decoder, ids = self.model.decoder, list(counts)
        decoder.token_ids.copy_(torch.tensor(ids))
        frequency = torch.tensor(list(counts.values())).log()
        decoder.head.bias.copy_(frequency - frequency.mean())
        captions = Counter(token for row in self.train_rows for token in set(self.spelled[row["answer"]]))
        # The chance that a use of the token is followed by another.
        again = [(max(count - captions[token], 0) + PRIOR_REUSES) / (count + 1) for token, count in counts.items()]
        decoder.reuse_cost[ids] = -torch.tensor(again).log().to(decoder.reuse_cost)
        # These are how byte-level, SentencePiece and Moses vocabularies mark a space.
        pieces = self.processor.tokenizer.convert_ids_to_tokens(ids)
        decoder.opens_word[ids] = torch.tensor([piece.startswith(("Ġ", "▁")) for piece in pieces]).to(
            decoder.opens_word
        )
        decoder.closes_word[ids] = torch.tensor([piece.endswith("</w>") for piece in pieces]).to(decoder.closes_word)

    def fit_decoder(self) -> None:
        model, rank = self.model, self.settings["lora_rank"]
        model.eval().embedder.requires_grad_(False)
        self.embeddings = {}
        for patient in self.patients(self.train_rows + self.validation_rows, "Embedding slides"):
            inputs = self.processor(patient.bag).to(model.device)
            self.embeddings[patient.rows[0]["patient_id"]] = model.embed_slides(**inputs)[0].cpu()
        if self.settings["ridge"]:
            self.fit_evidence()
        self.states = None
        if model.language_model is not None:
            sample = [self.spelled[row["answer"]] for row in self.train_rows[:CAPTIONS_FOR_SCALE]]
            texts = sample if rank else list(self.spelled.values())
            states = FrozenStates(model.language_model, texts, quiet=self.args.disable_tqdm)
            scale, mean = torch.std_mean(torch.cat([states[ids] for ids in sample]), dim=0)
            model.decoder.state_mean.copy_(mean)
            model.decoder.state_scale.copy_(scale.clamp(min=0.01 * float(scale.mean())))
            self.states = None if rank else states
        if rank:
            with tuned_with_lora(model.language_model, rank):
                self.run_trainer(model, self.collate, stage="writing")
        else:
            self.run_trainer(_DecoderAlone(model.decoder), self.collate, stage="writing")

    def fit_evidence(self) -> None:
        """One logistic regression for each token, from the slide's embedding to whether its caption has the token."""
        decoder, rows, end = self.model.decoder, self.train_rows, self.processor.tokenizer.eos_token_id
        ids = decoder.token_ids.cpu()
        has = torch.stack([torch.isin(ids, torch.tensor([*self.spelled[row["answer"]], end])) for row in rows]).float()
        slides = torch.stack([self.embeddings[row["patient_id"]] for row in rows])
        share = (has.sum(0) + 0.5) / (len(rows) + 1)
        # Steps are scaled to the curvature, which differs a hundredfold between common and rare tokens.
        curvature = len(rows) * share * (1 - share)
        weight_step, bias_step = (curvature / slides.shape[1] + EVIDENCE_SPREAD**-2).rsqrt(), curvature.rsqrt()

        def loss(weight: Tensor, shift: Tensor) -> Tensor:
            weight, shift = weight * weight_step, shift * bias_step
            misfit = binary_cross_entropy_with_logits(slides @ weight + share.logit() + shift, has, reduction="sum")
            return misfit + (weight.square().sum() + shift.square().sum()) / (2 * EVIDENCE_SPREAD**2)

        weight, shift = minimise(loss, decoder.evidence_weight.shape, share.shape)
        decoder.evidence_weight.copy_(weight * weight_step)
        decoder.evidence_bias.copy_(share.logit() + shift * bias_step)
        # The evidence now carries part of each token's frequency.
        decoder.head.bias.data -= share.log().to(decoder.head.bias)

    def collate(self, patients: list[Patient]) -> dict[str, Tensor]:
        rows = list(chain.from_iterable(patient.rows for patient in patients))
        texts = [self.spelled[row["answer"]] for row in rows]
        batch = self.processor.teacher_force(texts)
        batch["slide_embeddings"] = torch.stack([self.embeddings[row["patient_id"]] for row in rows])
        if self.states is not None:
            batch["states"] = torch.cat([self.states[ids] for ids in texts])
        return batch


class _DecoderAlone(nn.Module):
    """Leaves the frozen models out of the Trainer, which would write them to disk with every checkpoint."""

    accepts_loss_kwargs = True

    def __init__(self, decoder: CaptionDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        slide_embeddings: Tensor,
        states: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> CausalLMOutput:
        logits = self.decoder(input_ids, labels != IGNORED, slide_embeddings, states)
        return CausalLMOutput(loss=self.decoder.loss(logits, labels, num_items_in_batch))
