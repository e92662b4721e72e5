"""W2T, the Wsi2Text Transformer of "WSI-VQA" (Chen et al., 2024): a bag encoder and a decoder with co-attention.

Work is done at the level where it is shared: once per slide, then once per question, then per option or beam.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast

from .answering_w2t import answer_questions
from .configuration_w2t import W2TConfig
from .layers import BagEncoder, DecoderLayer, KeysValues, SlideMemory, TokenLayout, causal_mask, sinusoids
from .modeling_slide import IGNORED, Answer, Questions, SlideModel
from .rare_patches import Spotter
from .readout import Options, Readout, summarise
from .text_extractor import TextExtractor

# Finite, because beam search adds scores and must never meet infinity minus infinity.
IMPOSSIBLE = -1e4


@dataclass
class EncodedSlides:
    memory: SlideMemory
    spots: Tensor | None = None
    summaries: Tensor | None = None
    findings: Tensor | None = None


@dataclass
class Context:
    """Slides and questions, read once. It is not a tensor, so `generate` does not copy it for each beam."""

    slides: EncodedSlides
    slide_index: Tensor
    question_mask: Tensor
    prefixes: list[KeysValues]
    # With a readout: each question as one vector, its slide's findings, and its place in `readout.tasks` or -1.
    meanings: Any = None
    findings: Any = None
    routes: Any = None


class W2TModel(SlideModel, GenerationMixin):
    config_class = W2TConfig

    def __init__(self, config: W2TConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        if config.encoder_config.hidden_size != width:
            raise ValueError(f"The bag encoder is {config.encoder_config.hidden_size} wide and the decoder {width}.")
        self.encoder = BagEncoder(config.encoder_config)
        self.spotter = None
        if config.num_spots:
            self.spotter = Spotter(config.encoder_config.feature_dim, config.num_spots)
            self.spot_projection = nn.Linear(config.num_spots, width)
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.extractor = None
        if config.extractor_config is not None:
            self.extractor = TextExtractor(config.extractor_config).requires_grad_(False)
            self.extractor_projection = nn.Linear(config.meaning_size, width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers: Any = nn.ModuleList(
            DecoderLayer(width, config.intermediate_size, config.num_attention_heads, config.dropout, index)
            for index in range(config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.readout: Any = Readout(config) if config.use_readout else None
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is getattr(self, "spot_projection", None):
            # Loud enough to be heard over the token embeddings from the first step.
            initialization.normal_(module.weight, std=0.5)

    def encode_slides(self, features: Tensor, bag_sizes: Tensor, *, summarised: bool = True) -> EncodedSlides:
        features, sizes = self.visible_bags(features, bag_sizes)
        spots = None if self.spotter is None else self.spot_projection(self.spotter(features.split(sizes)))
        patches = self.encoder(features, sizes)
        memory = [layer.co_attention.keys_values(patches, sizes) for layer in self.layers]
        if self.readout is None or not summarised:
            return EncodedSlides(memory, spots)
        summaries = torch.stack([summarise(bag) for bag in features.split(sizes)])
        return EncodedSlides(memory, spots, summaries, self.readout(summaries))

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        states = self.embed_tokens(ids) * self.config.hidden_size**0.5
        return states + sinusoids(start, ids.shape[1], states)

    def meanings(self, text_ids: Tensor, text_mask: Tensor, text_terms: Tensor) -> Tensor:
        """One unit vector per text: the mean of the extractor's states or, without an extractor, its hashed words."""
        if self.extractor is None:
            counts = torch.zeros(len(text_terms), self.config.meaning_size, device=text_terms.device)
            return normalize(counts.scatter_add(1, text_terms % counts.shape[1], (text_terms > 0).float()))
        return normalize(torch.stack([states.float().mean(0) for states in self.extractor(text_ids, text_mask)]))

    def read_questions(
        self,
        slides: EncodedSlides,
        slide_index: Tensor,
        question_ids: Tensor,
        question_mask: Tensor,
        question_terms: Tensor,
        routes: Tensor,
    ) -> Context:
        """A question's tokens attend to each other and to the slide, never to an answer, so they are read once."""
        question_mask = question_mask.bool()
        layout = TokenLayout.of(question_mask, slide_index, len(slides.memory[0]))
        if self.extractor is None:
            states = layout.pack(self.embed(question_ids))
        else:
            extracted = pad_sequence(self.extractor(question_ids, question_mask), batch_first=True)
            extracted = nn.functional.pad(extracted, (0, 0, 0, question_ids.shape[1] - extracted.shape[1]))
            states = self.extractor_projection(layout.pack(extracted))
        states, prefixes = self.dropout(states), []
        for layer, memory in zip(self.layers[:-1], slides.memory, strict=False):
            states, prefix = layer(states, layout, memory, question_mask[:, None, None])
            prefixes.append(prefix)
        # Nothing reads the last layer's output for the question.
        context = Context(slides, slide_index, question_mask, [*prefixes, self.layers[-1].project(states, layout)[1:]])
        if slides.findings is not None:
            context.findings = slides.findings[slide_index]
            context.meanings = self.meanings(question_ids, question_mask, question_terms)
            guessed = self.readout.route_scores(context.meanings, question_terms).argmax(1)
            routes = torch.where(routes >= 0, routes, guessed)
            context.routes = routes.masked_fill(routes >= len(self.readout.tasks), -1)
        return context

    def decode(
        self, context: Context, question_index: Tensor, input_ids: Tensor, is_real: Tensor, cache: Any = None
    ) -> tuple[Tensor, TokenLayout]:
        """The decoder's packed logits. Row `i` of `input_ids` continues question `question_index[i]`."""
        past, (rows, length) = 0 if cache is None else cache.get_seq_length(), input_ids.shape
        layout = TokenLayout.of(is_real, context.slide_index[question_index], len(context.slides.memory[0]))
        sees_question = context.question_mask[question_index, None].expand(-1, length, -1)
        sees_answer = causal_mask(past, length, input_ids.device).expand(rows, -1, -1)
        may_attend = torch.cat([sees_question, sees_answer], dim=2)[:, None]
        states = self.embed(input_ids, past)
        if context.slides.spots is not None:
            states = states + context.slides.spots[context.slide_index[question_index], None]
        states = self.dropout(layout.pack(states))
        for layer, memory, question in zip(self.layers, context.slides.memory, context.prefixes, strict=True):
            prefix = tuple(part.index_select(0, question_index) for part in question)
            states, _ = layer(states, layout, memory, may_attend, prefix=prefix, cache=cache)
        return self.lm_head(self.norm(states)).float(), layout

    def task_log_probabilities(self, task: str, findings: Tensor, decoder_logits: Tensor) -> Tensor:
        """The distribution over a task's answer tokens. A survival task has one answer: its curve's median."""
        tokens = self.config.answer_tokens[task]
        if task in self.config.survival_days:
            steps_to_median = (self.readout.survival_curves(task, findings) > 0.5).sum(1)
            return (1.0 - one_hot(steps_to_median, len(tokens))) * IMPOSSIBLE
        direct, decoded = self.readout.task_blend[self.readout.tasks.index(task)]
        return (direct * self.readout.task_scores(task, findings) + decoded * decoder_logits[:, tokens]).log_softmax(1)

    def answer_tasks(self, logits: Tensor, context: Context, question_index: Tensor, is_first: bool) -> Tensor:
        """Make each question that asks a known task give one of the task's answer tokens, and then end."""
        routes = context.routes[question_index]
        steered = torch.full_like(logits, IMPOSSIBLE)
        steered[:, int(is_first) :, self.config.eos_token_id] = 0
        for route in routes[routes >= 0].unique().tolist() if is_first else ():
            task, rows = self.readout.tasks[route], (routes == route).nonzero()[:, 0]
            scores = self.task_log_probabilities(task, context.findings[question_index[rows]], logits[rows, 0])
            steered[rows[:, None], 0, self.config.answer_tokens[task]] = scores
        return torch.where(routes[:, None, None] >= 0, steered, logits)

    def forward(
        self,
        input_ids: Tensor,
        *,
        labels: Tensor | None = None,
        context: Context | None = None,
        question_index: Tensor | None = None,
        cache: Any = None,
        num_items_in_batch: Tensor | int | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> CausalLMOutputWithPast:
        """Takes the processor's output. `labels[i, t]` is the token that should follow `input_ids[i, t]`."""
        context = context or self.read(**inputs, summarised=labels is None)
        if question_index is None:
            question_index = torch.arange(len(input_ids), device=input_ids.device)
        is_first = cache is None or cache.get_seq_length() == 0
        is_real = torch.ones_like(input_ids, dtype=torch.bool) if labels is None else labels != IGNORED
        packed, layout = self.decode(context, question_index, input_ids, is_real, cache)
        if labels is not None:
            loss = cross_entropy(packed, layout.pack(labels), reduction="sum") / (num_items_in_batch or len(packed))
            return CausalLMOutputWithPast(loss=loss, logits=None if self.training else layout.pad(packed))
        logits = layout.pad(packed)
        if context.routes is not None:
            logits = self.answer_tasks(logits, context, question_index, is_first)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def read(self, features: Tensor, bag_sizes: Tensor, *, summarised: bool, **questions: Tensor) -> Context:
        return self.read_questions(self.encode_slides(features, bag_sizes, summarised=summarised), **questions)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, *, slides: EncodedSlides | None = None, **kwargs: Any) -> Any:
        """Takes the processor's output and any generation option. The sequences hold the answers alone.

        Pass `slides=model.encode_slides(...)` in place of the bags to ask more of slides that are already encoded.
        """
        names = "slide_index", "question_ids", "question_mask", "question_terms", "routes"
        if "context" not in kwargs:
            slides = slides or self.encode_slides(kwargs.pop("features"), kwargs.pop("bag_sizes"))
            kwargs["context"] = self.read_questions(slides, **{name: kwargs.pop(name) for name in names})
        kwargs.setdefault("question_index", torch.arange(len(input_ids), device=input_ids.device))
        return super().generate(input_ids, **kwargs)

    def log_likelihoods(self, context: Context, question_index: Tensor, input_ids: Tensor, labels: Tensor) -> Tensor:
        """The decoder's log-probability of each row's whole answer."""
        packed, layout = self.decode(context, question_index, input_ids, labels != IGNORED)
        return -layout.pad(cross_entropy(packed, layout.pack(labels), reduction="none")).sum(1)

    def read_options(self, encoded: Any) -> Options:
        meanings = self.meanings(encoded["text_ids"], encoded["text_mask"], encoded["text_terms"])
        terms = (encoded[name] for name in ("term_ids", "term_values", "term_option"))
        return Options(encoded["question_index"], meanings, *terms)

    def option_scores(self, context: Context, encoded: Any) -> Tensor:
        """One logit per option of `processor.encode_options`."""
        direct, decoded = (0.0, 1.0) if self.readout is None else self.readout.option_blend.tolist()
        scores = torch.zeros(len(encoded["question_index"]), device=self.device)
        if decoded:
            rows = (encoded[name] for name in ("question_index", "input_ids", "labels"))
            scores = scores + decoded * self.log_likelihoods(context, *rows)
        if direct:
            options = self.read_options(encoded)
            wording = self.readout.wording_scores(options, context.meanings)
            scores = scores + direct * (wording + self.readout.evidence_scores(options, context.findings))
        return scores

    @torch.no_grad()
    def answer(self, processor: Any, slides: EncodedSlides, questions: Questions, **options: Any) -> list[Answer]:
        return answer_questions(self, processor, slides, questions, **options)
