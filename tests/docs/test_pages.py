"""Each page's commands and Python run from top to bottom, in a folder with the files that the page names.

The README, python.md and own-data.md have tests of their own. Commands that need a server, a GPU or minutes of
training are only parsed here, and run in the tests of their features.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from typer.main import get_command

from dataset_builder.pairs import Pair, write_pairs
from dataset_builder.synthetic import draw_slide
from training.arguments import parse_arguments
from w2t_cli.main import app
from w2t_hf.tables import read_table, write_table

ROOT = Path(__file__).parents[2]
ONLY_PARSED = re.compile(
    r"w2t (crossval|push|reproduce|demo|view|pretrain-encoder)|--(llm|push_to_hub|encoder (uni|my))|cleaned"
)
BRIEFLY = "--max_steps 2 --least_steps 0 --disable_tqdm true --text_extractor scratch"
REPORT = "Invasive ductal carcinoma, grade {}. No necrosis."


def steps(page):
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield block, None
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                for command in re.sub(r"(^|\s)#.*", "", line).split("&&"):
                    yield command.strip(), shlex.split(command)


def small_files(*, planted, planted_model, **_):
    Path("wsi-vqa").symlink_to(planted.dataset.root)
    Path("model").symlink_to(planted_model)
    shutil.copy(planted.dataset.root / planted.dataset.rows()[0]["bags"][0], "a.safetensors")


def training_files(*, planted, planted_model, **_):
    small_files(planted=planted, planted_model=planted_model)
    planted.write(Path("other"), patients=20, first=500).root.rename("new-cohort")


def bag_files(**_):
    for name in "ab":
        with h5py.File(f"{name}.h5", "w") as file:
            file["features"], file["coords"] = np.ones((2, 1024), "f"), [[0, 0], [256, 0]]


def slide_files(*, demo_run, **_):
    Path("w2t-demo").symlink_to(demo_run)
    Path("MODEL").symlink_to(demo_run / "model")
    for name in ("slides/a.svs", "more-slides/c.svs", "slide.svs", "a.svs", "b.svs"):
        draw_slide(name, {"growth_pattern": "solid"}, size=(512, 512), seed=0)


def cohort_files(*, demo_run, **_):
    slide_files(demo_run=demo_run)
    Path("bags").symlink_to(demo_run / "bags")
    shutil.copy("bags/synthetic-001.safetensors", "a.safetensors")
    shutil.copy(demo_run / "synthetic-cohort/synthetic-manifest.csv", "slides.csv")
    Path("questions").mkdir()
    shutil.copy(demo_run / "synthetic-cohort/synthetic-qa.json", "questions")
    slides = read_table("slides.csv")["slide"]
    write_table("captions.csv", [{"id": slide, "caption": REPORT.format(at % 3)} for at, slide in enumerate(slides)])


def clinical_files(*, request, **_):
    Path("biotab").symlink_to(request.getfixturevalue("real_data") / "clinical/biotab")
    columns = {"patient": "p1", "grade": "2", "ER status": "positive", "Follow-up (months)": "7", "status": "dead"}
    write_table("cohort.xlsx", [columns, columns | {"patient": "p2", "grade": "3", "status": "alive"}])
    write_table("reports.csv", [{"id": "p1", "report": REPORT.format(2)}])
    Path("reports").mkdir()
    Path("reports/p1.txt").write_text(REPORT.format(2))
    write_pairs("closed.json", [Pair("p1", "What is the grade?", "grade 2", ("grade 1", "grade 2"))])


# For each page, what writes its inputs, and a file or a variable that it must leave.
PAGES = {
    "bags": (bag_files, "patient"),
    "baselines": (small_files, "abmil/config.json"),
    "captioning": (cohort_files, "captioner/config.json"),
    "datasets": (cohort_files, "wsi-vqa/README.md"),
    "evaluation": (small_files, "report/report.html"),
    "heatmaps": (slide_files, "map.geojson"),
    "questions": (clinical_files, "reviewed.json"),
    "slides": (slide_files, "bags/a.safetensors"),
    "training": (training_files, "merged/config.json"),
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, w2t, demo_run, planted, planted_model, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    prepare, result = PAGES[page]
    prepare(demo_run=demo_run, planted=planted, planted_model=planted_model, request=request)
    names = {}
    for text, words in steps(f"docs/{page}.md"):
        if words is None:
            exec(text, names)
        elif words[:1] == ["w2t"] and not ONLY_PARSED.search(text):
            if "apply-review" in words:
                write_table("review.xlsx", read_table("review.xlsx").assign(verdict="keep").to_dict("records"))
            is_captioner = ["--config_overrides", "language_model=scratch"] * ("captioner" in words)
            added = {"train": BRIEFLY.split() + is_captioner, "evaluate": ["--no-meteor"]}
            w2t(*words[1:], *added.get(words[1], []))
    assert result in names or Path(result).is_file()


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_every_command_names_real_scripts_and_options(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("model", "adapter", "wsi-vqa"):
        Path(folder).mkdir()
    for text, words in steps(page):
        for script in re.findall(r"benchmarks/\w+\.py", text):
            source = (ROOT / script).read_text()
            assert [flag for flag in words if flag.startswith("--") and json.dumps(flag) not in source] == []
        if starts := [
            at + 1 for at, word in enumerate(words or ()) if Path(word).name in ("w2t", "w2t_cli", "train.py")
        ]:
            arguments, command = ["train"] * ("train.py" in words) + words[starts[0] :], get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            if passed_on := command.make_context(command.name, arguments).args:
                parse_arguments(["--dataset", "any", "--output_dir", "any", "--use_cpu", *passed_on])
