"""What the viewer does for each action. It keeps nothing of a browser tab, so tabs cannot disturb each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from w2t_cli.viewer import panels
from w2t_cli.viewer.library import BAGS_IN_MEMORY, Library
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.explain import Explanation
from w2t_hf.explain.picture import backdrop
from w2t_hf.slides.reader import Thumbnail

THUMBNAIL_SIDE = 1600
EXAMPLES = 6


@dataclass(frozen=True)
class Asked:
    """An empty `question` asks for the draft report."""

    slide: str
    question: str
    choices: tuple[str, ...] = ()


# The HTML of the panels that change, by name: answer, map, patches or zoom.
Panels = dict[str, str]


class Desk:
    def __init__(self, library: Library, checkpoint: Checkpoint, captioner: Checkpoint | None = None) -> None:
        if captioner is not None and not _writes_reports(captioner):
            raise ValueError(f"--captioner names a {captioner.preset} model. Train one with --preset captioner.")
        self.library, self.checkpoint = library, checkpoint
        self.answers_questions = not _writes_reports(checkpoint)
        self.captioner = captioner or (None if self.answers_questions else checkpoint)
        self.examples = [task.questions[0] for task in checkpoint.tasks.values() if task.questions][:EXAMPLES]
        self._thumbnail = lru_cache(BAGS_IN_MEMORY)(self._read_thumbnail)
        self._explanation = lru_cache(BAGS_IN_MEMORY)(self._explain)

    def show_slide(self, name: str) -> Iterator[Panels]:
        """The thumbnail comes first, since embedding may take minutes."""
        yield self._plain(name) | {"answer": panels.message("Reading the slide…")}
        bag = self.library.bag(name, self.checkpoint)
        self.checkpoint.encode([bag])
        yield {"answer": panels.message(f"Ready: {len(bag.features):,} patches.")}

    def show_answer(self, asked: Asked, *, word: int | None = None, option: str | None = None) -> Iterator[Panels]:
        """The answer comes first, and then the map of a `word`, an `option` or the answer itself."""
        try:
            why = self._explanation(asked)
            yield {"answer": panels.answer(asked.question, why.answer, why.words, word=word, option=option)}
            heatmap = why.heatmap(option) if word is None else why.attention(why.words[word])
        except Exception:
            yield self._plain(asked.slide)  # The last question's map must not pass for this one's.
            raise
        if heatmap.missing_positions:
            yield {"map": panels.ranking(heatmap), "patches": ""}
            return
        with self.library.slide(asked.slide) as slide:
            thumbnail, picture = self._thumbnail(asked.slide) or (backdrop(heatmap, None), None)
            shown = {"map": panels.slide_map(thumbnail, picture, heatmap)}
            if slide is not None:
                shown["patches"] = panels.top_patches(heatmap, slide)
                for best in heatmap.top(1):
                    x, y = heatmap.boxes()[best.row].reshape(2, 2).mean(0).astype(int).tolist()
                    shown["zoom"] = panels.zoom(slide, x, y)
        yield shown

    def show_place(self, name: str, x: int, y: int) -> Iterator[Panels]:
        with self.library.slide(name) as slide:
            shown = panels.zoom(slide, x, y) if slide else panels.message("A bag has no pixels to show.")
        yield {"zoom": shown}

    def _plain(self, name: str) -> Panels:
        if (thumbnail := self._thumbnail(name)) is None:
            return {"map": panels.message("This bag came without its slide."), "patches": "", "zoom": ""}
        hint = panels.message("Click the slide to see a place at full resolution.")
        return {"map": panels.slide_map(*thumbnail), "patches": "", "zoom": hint}

    def _read_thumbnail(self, name: str) -> tuple[Thumbnail, str] | None:
        with self.library.slide(name) as slide:
            thumbnail = slide.thumbnail(THUMBNAIL_SIDE) if slide else None
        return (thumbnail, panels.data_url(thumbnail.pixels)) if thumbnail else None

    def _explain(self, asked: Asked) -> Explanation:
        checkpoint = self.checkpoint if asked.question else self.captioner or self.checkpoint
        bag = self.library.bag(asked.slide, checkpoint)
        return Explanation(checkpoint, bag, asked.question, choices=list(asked.choices))


def _writes_reports(checkpoint: Checkpoint) -> bool:
    return checkpoint.model.config.model_type == "w2t_captioner"
