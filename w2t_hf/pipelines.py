"""The slide pipelines."""

from collections.abc import Sequence
from pathlib import Path
from types import GeneratorType
from typing import Any

from transformers import AutoModel, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from w2t_hf import models  # noqa: F401  (registers the Auto classes)
from w2t_hf.captioning import caption_bags
from w2t_hf.models.sharing import PrivateByDefault


class SlidePipeline(PrivateByDefault, Pipeline):
    """Takes a slide, a bag file, a `Bag` or a tensor. A list gives a list; an inner list is one patient's slides."""

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from w2t_hf.checkpoint import Checkpoint

        super().__init__(*args, **kwargs)
        self.checkpoint = Checkpoint(self.model, self.processor)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        opening = {name: options.pop(name) for name in ("bag_encoder", "slide_mpp") if name in options}
        return opening, options.pop("generate_kwargs", {}) | options, {}

    def __call__(
        self, slides: Any, *, batch_size: int | None = None, num_workers: int | None = None, **options: Any
    ) -> Any:
        # A slide is already a batch of patches and questions, so slides run one at a time.
        if isinstance(slides, list | tuple | GeneratorType):
            return [self.run_slide(slide, options) for slide in slides]
        return self.run_slide(slides, options)

    def run_slide(self, slide: Any, options: dict[str, Any]) -> Any:
        opening, asking, _ = self._sanitize_parameters(**options)
        return self._forward(
            self.preprocess(slide, **self._preprocess_params | opening), **self._forward_params | asking
        )

    def preprocess(self, slide: Any, **opening: Any) -> Any:
        return self.checkpoint.open_bag(slide, **opening) if isinstance(slide, str | Path | list | tuple) else slide

    def postprocess(self, answers: Any) -> Any:
        return answers

    def _save_locally(self, save_directory: str | Path, **options: Any) -> None:
        # The inherited method marks the checkpoint as custom code, which would then demand `trust_remote_code`.
        self.model.save_pretrained(save_directory, **options)
        self.processor.save_pretrained(str(save_directory))


class SlideQuestionAnsweringPipeline(SlidePipeline):
    def __call__(
        self, slides: Any, question: str | Sequence[str] | None = None, choices: Sequence | None = None, **options: Any
    ) -> Any:
        """A list of questions gives a list of answers. `choices` is one list for all of them, or a list for each."""
        question = question if question is None or isinstance(question, str) else list(question)
        options |= {name: value for name, value in (("question", question), ("choices", choices)) if value is not None}
        return super().__call__(slides, **options)

    def run_slide(self, slide: Any, options: dict[str, Any]) -> Any:
        given = self._forward_params | options
        self.checkpoint.check_questions(_pair_up(given.get("question"), given.get("choices")))
        return super().run_slide(slide, options)

    def _forward(self, bag: Any, question: Any = None, choices: Any = None, **generation: Any) -> Any:
        answers = self.checkpoint.ask(bag, _pair_up(question, choices), **generation)
        return answers[0] if isinstance(question, str) else answers


def _pair_up(question: Any, choices: Any) -> list[dict[str, Any]]:
    if question is None:
        raise ValueError('Ask a question, as in ask(slide, question="What is the grade?").')
    questions = [question] if isinstance(question, str) else list(question)
    is_shared = not choices or not any(entry is None or isinstance(entry, list | tuple) for entry in choices)
    if not is_shared and len(choices) != len(questions):
        raise ValueError(f"{len(questions)} questions came with {len(choices)} lists of choices.")
    return [{"question": text, "choices": choices if is_shared else choices[at]} for at, text in enumerate(questions)]


class SlideCaptioningPipeline(SlidePipeline):
    """Gives `caption`, a `notice` that it is a generated draft, and the slide's `embedding`."""

    def __call__(
        self, slides: Any, *, batch_size: int | None = None, num_workers: int | None = None, **options: Any
    ) -> Any:
        if not isinstance(slides, list | tuple | GeneratorType):
            return self.run_slide(slides, options)
        opening, generation, _ = self._sanitize_parameters(**options)
        bags = (self.preprocess(slide, **self._preprocess_params | opening) for slide in slides)
        return list(caption_bags(self.checkpoint, bags, **self._forward_params | generation))

    def _forward(self, bag: Any, **generation: Any) -> Any:
        return next(caption_bags(self.checkpoint, [bag], **generation))


PIPELINE_REGISTRY.register_pipeline(
    "slide-captioning", pipeline_class=SlideCaptioningPipeline, pt_model=AutoModel, type="multimodal"
)
PIPELINE_REGISTRY.register_pipeline(
    "slide-question-answering", pipeline_class=SlideQuestionAnsweringPipeline, pt_model=AutoModel, type="multimodal"
)
