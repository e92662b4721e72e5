"""The viewer's Gradio page: its controls, and which action each one starts."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr

from w2t_cli.viewer import panels
from w2t_cli.viewer.desk import Asked, Desk, Panels
from w2t_hf.explain.picture import OPACITY

MASTHEAD = (
    '<div class="masthead"><h1>W2T</h1><span class="hint">Ask the slide, and see where the answer came from.</span>'
    '<p class="flag">Research use only. Not for diagnosis.</p></div>'
)
SET_OPACITY = "(value) => { document.documentElement.style.setProperty('--overlay-opacity', value); }"
# A model keeps its last slide and takes hooks while it is explained, so one action uses it at a time.
ONE_AT_A_TIME = {"concurrency_id": "model", "concurrency_limit": 1}
Updates = Iterator[dict[Any, Any]]


def build_page(desk: Desk) -> Any:
    clicks = (panels.ASSETS / "clicks.js").read_text(encoding="utf-8")
    panel = partial(gr.HTML, js_on_load=clicks, apply_default_css=False)
    names, can_ask, shown = list(desk.library.entries), desk.answers_questions, {}
    with gr.Blocks(title="W2T viewer", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(MASTHEAD, apply_default_css=False)
        with gr.Row():
            with gr.Column(scale=4, min_width=300):
                with gr.Group():
                    slide = gr.Dropdown(names, value=names[0], label="Slide", elem_id="slide")
                    question = gr.Textbox(label="Question", max_lines=1, visible=can_ask)
                    choices = gr.Textbox(label="Options", placeholder="Optional. One on each line.", visible=can_ask)
                with gr.Row():
                    ask = gr.Button("Ask", variant="primary", min_width=100, visible=can_ask)
                    draft = gr.Button("Draft the report", min_width=100, visible=desk.captioner is not None)
                shown["answer"] = panel(elem_id="answer", min_height=60)
                with gr.Column(elem_id="examples", visible=bool(desk.examples)):
                    gr.HTML(panels.message("Examples"), apply_default_css=False)
                    examples = [gr.Button(text, size="sm") for text in desk.examples]
            with gr.Column(scale=7, min_width=420):
                shown["map"] = panel(elem_id="map")
                opacity = gr.Slider(0, 1, OPACITY, step=0.05, label="Overlay opacity", elem_id="opacity")
            with gr.Column(scale=4, min_width=280):
                shown["zoom"], shown["patches"] = panel(), panel()
        asked = gr.State()

        def deliver(steps: Iterator[Panels], *, blame: str = "answer") -> Updates:
            try:
                for step in steps:
                    yield {shown[name]: html for name, html in step.items()}
            except Exception as error:
                if not isinstance(error, ValueError | OSError):
                    logging.exception("The viewer failed")
                yield {shown[blame]: panels.message(str(error), is_error=True)}

        def on_slide(name: str, _: Any = gr.Progress(track_tqdm=True)) -> Updates:  # noqa: B008
            yield dict.fromkeys(shown.values(), "")  # Nothing of the last slide may stay if this one fails.
            yield from deliver(desk.show_slide(name))

        def answer(now: Asked) -> Updates:
            for update in deliver(desk.show_answer(now)):
                yield update | {asked: now}

        def on_ask(name: str, text: str, options: str) -> Updates:
            if not text.strip():
                yield {shown["answer"]: panels.message("Type a question, or click an example.", is_error=True)}
            else:
                yield from answer(Asked(name, text.strip(), tuple(filter(None, map(str.strip, options.splitlines())))))

        def on_example(name: str, text: str) -> Updates:
            for update in answer(Asked(name, text)):
                yield update | {question: text, choices: ""}

        def on_draft(name: str, _: Any = gr.Progress(track_tqdm=True)) -> Updates:  # noqa: B008
            yield from answer(Asked(name, ""))

        def on_choose(now: Asked, event: gr.EventData) -> Updates:
            word, option = getattr(event, "word", None), getattr(event, "option", None)
            yield from deliver(desk.show_answer(now, word=word, option=option or None))

        def on_place(name: str, event: gr.EventData) -> Updates:
            yield from deliver(desk.show_place(name, int(event.x), int(event.y)), blame="zoom")

        outputs = [*shown.values(), asked]
        # The last of several quick clicks is the one that must be shown.
        quiet = {"show_progress": "hidden", "trigger_mode": "always_last", "api_visibility": "private"}
        quick = quiet | ONE_AT_A_TIME
        slow = quick | {"show_progress": "full", "show_progress_on": shown["answer"]}
        gr.on([page.load, slide.change], on_slide, slide, outputs, **slow)
        gr.on([ask.click, question.submit], on_ask, [slide, question, choices], outputs, **quick)
        for example in examples:
            example.click(on_example, [slide, example], [*outputs, question, choices], **quick)
        draft.click(on_draft, slide, outputs, **slow)
        shown["answer"].select(on_choose, asked, outputs, **quick)
        gr.on([shown[name].select for name in ("map", "patches", "zoom")], on_place, slide, shown["zoom"], **quiet)
        opacity.change(None, opacity, js=SET_OPACITY)
    return page
