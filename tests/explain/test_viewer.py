"""`w2t view`, in a real browser."""

import re
import shutil
import threading
from urllib.parse import urlsplit

import pytest

from w2t_cli.viewer.library import Library
from w2t_hf import save_bag
from w2t_hf.slides import embedding

gr = pytest.importorskip("gradio", reason="the viewer extra is not installed")
playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
MARKUP = "<img src=x onerror=alert(1)>${7*7}{{value}}"
PATIENCE = 120_000


@pytest.fixture
def visit(w2t, monkeypatch):
    """Runs `w2t view`, and in place of its wait for Ctrl+C hands the open page to `browse`."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE)

    def run(browse, *arguments):
        hosts, dialogs = set(), []

        def block_thread(server):
            try:
                with playwright.sync_playwright() as driver:
                    page = driver.chromium.launch(executable_path=chromium, args=QUIET.split()).new_page()
                    page.set_default_timeout(PATIENCE)
                    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
                    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
                    page.on("console", lambda note: "Content Security Policy" in note.text and hosts.add(note.text))
                    page.goto(server.local_url)
                    browse(page)
                assert (server.server_name, server.analytics_enabled, server.share) == ("127.0.0.1", False, False)
            finally:
                server.close()

        monkeypatch.setattr(gr.Blocks, "block_thread", block_thread)
        assert "http://127.0.0.1:" in w2t("view", *arguments).out
        assert hosts - {None} == {"127.0.0.1"} and not dialogs

    return run


def ask(page, question, options=""):
    page.get_by_label("Question", exact=True).fill(question)
    page.get_by_label("Options").fill(options)
    page.get_by_role("button", name="Ask", exact=True).click()


def test_a_pathologist_asks_a_slide_and_sees_why(visit, demo_run, drawn, tmp_path, monkeypatch):
    (folder := tmp_path / "slides").mkdir()
    shutil.copy(drawn[0], folder / f"{MARKUP}.tif")
    (folder / "broken.tif").write_bytes(b"not a slide")
    (secret := tmp_path / "secret.txt").write_text("private")
    embedded, progress_seen, embed = [], threading.Event(), embedding.embed_tiling

    def embed_and_wait(*arguments, **options):
        embedded.append(embed(*arguments, **options))
        progress_seen.wait(PATIENCE / 1000)
        return embedded[-1]

    def choose(page, name):
        page.get_by_label("Slide", exact=True).click()
        page.get_by_role("option", name=name).click()

    def browse(page):
        title, place, overlay = (page.locator(f"#{name}") for name in ("map-title", "zoom-place", "overlay"))
        expect(page.get_by_text("Research use only")).to_be_visible()
        expect(page.locator("#answer")).to_contain_text("8/8 patch")
        progress_seen.set()
        expect(page.get_by_text("Ready: 8 patches")).to_be_visible()

        page.get_by_role("button", name="What is the growth pattern?").click()
        expect(title).to_have_text("Evidence for “glandular”")
        expect(overlay).to_be_visible()
        assert overlay.evaluate("image => image.decode().then(() => image.naturalWidth)") == 1024
        assert overlay.bounding_box() == page.locator(".tissue").bounding_box()
        centres = {f"x {x + 128}, y {y + 128}" for x, y, _, _ in drawn[1]["growth_pattern"]}
        centres.remove(place.inner_text())
        page.get_by_alt_text("Top patch 2").click()
        expect(place).to_have_text(centres.pop())

        shown = overlay.bounding_box()
        page.locator(".stage").click(position={"x": shown["width"] * 0.932, "y": shown["height"] * 0.108})
        expect(place).to_have_text(re.compile(r"x 95\d, y 5\d$"))
        assert page.locator("#zoom").bounding_box()["width"] == 768
        page.locator("#opacity input[type=range]").fill("0.25")
        expect(overlay).to_have_css("opacity", "0.25")

        page.locator(".word", has_text="growth").click()
        expect(title).to_have_text("Attention of “growth”")
        page.locator(".option", has_text="solid").click()
        expect(title).to_have_text("Evidence for “solid”")

        ask(page, f"{MARKUP} Who won the cup?", f"{MARKUP}\nnobody")
        expect(page.locator(".asked")).to_have_text(f"{MARKUP} Who won the cup?")
        expect(page.locator(".option", has_text=MARKUP)).to_be_visible()
        expect(page.get_by_text("Out of scope").first).to_be_visible()
        ask(page, "why " * 600)
        expect(page.get_by_role("alert")).to_contain_text("over the limit")
        expect(overlay).to_have_count(0)

        choose(page, "broken")
        expect(page.get_by_role("alert")).to_contain_text("broken.tif cannot be read")
        expect(page.locator(".tissue")).to_have_count(0)
        choose(page, MARKUP)
        expect(page.get_by_text("Ready: 8 patches")).to_be_visible()

        assert page.request.get(f"{page.url}gradio_api/file={secret}").status == 404
        assert page.request.post(f"{page.url}gradio_api/upload").status == 404
        assert page.request.get(page.url, headers={"Host": "elsewhere.example"}).status == 403

    monkeypatch.setattr(embedding, "embed_tiling", embed_and_wait)
    visit(browse, demo_run / "model", folder)
    assert len(embedded) == 1


def test_bags_get_a_ranked_list_a_survival_curve_and_a_draft_report(visit, model_of, planted, tmp_path):
    save_bag(planted.dataset.load_bag(planted.dataset.rows("test")[0]["bags"]), tmp_path / "a.safetensors")

    def browse(page):
        expect(page.get_by_text("Ready:")).to_be_visible()
        ask(page, "What is the survival time?")
        expect(page.get_by_label("Survival curve")).to_be_visible()
        expect(page.locator("#map")).to_contain_text("holds no patch coordinates")
        page.get_by_role("button", name="Draft the report").click()
        expect(page.locator("#answer-text")).to_contain_text("carcinoma")
        expect(page.get_by_text("not a diagnosis")).to_be_visible()

    visit(browse, model_of("default"), tmp_path, "--captioner", model_of("captioner-scratch"))


def test_only_slides_inside_the_folder_can_be_opened(drawn, tmp_path):
    (tmp_path / "linked.tif").symlink_to(drawn[0])
    with pytest.raises(FileNotFoundError, match="Links to files outside"):
        Library(tmp_path)
    shutil.copy(drawn[0], tmp_path / "own.tif")
    library = Library(tmp_path)
    assert (list(library.entries), library.left_out) == (["own"], [tmp_path / "linked.tif"])
    (tmp_path / "linked.tif").replace(tmp_path / "own.tif")
    for name in ("linked", "own", str(drawn[0])):
        with pytest.raises(FileNotFoundError, match="not in the viewer's folder"), library.slide(name):
            pass


def test_a_slide_is_embedded_once_or_not_at_all_when_it_has_a_bag(demo, demo_run, drawn, monkeypatch):
    library = Library(drawn[0])
    first = library.bag("case", demo)
    assert first.features.equal(demo.open_bag(drawn[0]).features)
    library.bag.cache_clear()
    monkeypatch.setattr(embedding, "embed_tiling", lambda *_, **__: pytest.fail("a slide was embedded again"))
    with_bags = Library(demo_run / "synthetic-cohort" / "slides", bags=demo_run / "bags")
    assert with_bags.bag("synthetic-001", demo).slide_id == "synthetic-001"
    assert library.bag("case", demo).features.equal(first.features)
