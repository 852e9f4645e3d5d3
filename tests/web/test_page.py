"""The page's main paths, in headless Chromium."""

import base64
import json
import os
import re
import shutil
import sys
from contextlib import contextmanager

import pytest
import tiny
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from servers import PICTURE, UPLOAD, serving

from mmretrieval import Classifier, Index, UserError, update_index
from mmretrieval.web.library import Library
from mmretrieval.web.messages import Indexing

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")

TRICK = "<img src=x onerror=window.run=1>'\"${window.run=1}{{7*7}}"
# Only Linux takes such a file name.
ODD_NAME, ODD_NAME_SHOWN = (os.fsdecode(b"<b>\xff"), "<b>\\udcff") if sys.platform == "linux" else ("odd", "odd")
HAND_OVER = """([kind, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (char) => char.charCodeAt(0))], "a.jpg"));
    const event = kind === "drop"
        ? new DragEvent(kind, { dataTransfer: transfer }) : new ClipboardEvent(kind, { clipboardData: transfer });
    document.dispatchEvent(event);
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "photos").mkdir()
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:06:30 14:05:00"
    tiny.picture(100).save(folder / "photos" / f"{ODD_NAME}.jpg", exif=exif)
    (folder / "photos" / f"{ODD_NAME}.txt").write_text(TRICK)
    for name in ("twin-1.jpg", "twin-2.jpg"):
        tiny.picture(101).save(folder / "photos" / name)
    return [folder / "photos", tiny.write_colour_shard(folder / "colours.tar", 37)]


@pytest.fixture(scope="module")
def index(sources, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    update_index(sources, folder, model=model)
    with Index.open(folder, model=model) as opened:
        opened.classify(["red", "blue"], save_tags=True, folder=str(sources[0]))
        yield opened


@pytest.fixture(scope="module")
def indexing():
    """Put an `Indexing` in it to make the server look like a demo at work."""
    return []


@pytest.fixture(scope="module")
def address(index, indexing):
    library = Library("photos", index, lambda: next(iter(indexing), None))
    library.examples = lambda: ["red & blue"]  # A random model matches nothing well.
    with serving(library) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@contextmanager
def opened(browser, address, **settings):
    """The open page. This also checks that it asked no other host and that no script failed."""
    requests, errors = [], []
    with browser.new_page(base_url=address, **settings) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: re.search("Security Policy|js_on_load", line.text) and errors.append(line.text))
        page.goto("/")
        yield page
    assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []
    assert errors == []


@pytest.fixture(scope="module")
def shared_page(browser, address):
    """Loading Gradio takes longer than a test does."""
    with opened(browser, address) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    shared_page.keyboard.press("Escape")
    shared_page.get_by_role("tab", name="Search").click()
    shared_page.evaluate("history.pushState(null, '', '/'), dispatchEvent(new PopStateEvent('popstate'))")
    expect(summary(shared_page)).to_have_text("40 pictures")
    expect(shared_page.locator("#results .tile")).to_have_count(30)
    return shared_page


def summary(page):
    return page.locator("#results .summary")


def search(page, text):
    page.get_by_label("Search text").fill(text)
    page.get_by_label("Search text").press("Enter")
    expect(summary(page)).to_contain_text(text)


def shown(page, within="#results"):
    hits = page.locator(f"{within} .tile").evaluate_all("tiles => tiles.map(tile => tile.dataset.hit)")
    return [json.loads(hit)["id"] for hit in hits]


def ids(index, *text, top=30, **query):
    return [hit.id for hit in index.search(*text, top=top, **query)]


def test_text_search_load_more_and_bookmark(page, index):
    page.get_by_role("link", name="red & blue").click()
    expect(summary(page)).to_contain_text("red & blue")
    assert shown(page) == ids(index, "red & blue")
    page.wait_for_function("document.querySelector('.tile img').naturalWidth > 0")

    page.get_by_label("Search text").fill("typed, but not searched for")
    page.get_by_role("button", name="Load more").click()
    expect(page.locator("#results .tile").nth(30)).to_be_focused()
    assert shown(page) == ids(index, "red & blue", top=50)
    expect(page.get_by_role("button", name="Load more")).to_be_hidden()

    assert page.url.endswith("/?q=red+%26+blue")
    page.reload()
    expect(summary(page)).to_contain_text("red & blue")
    expect(page.get_by_label("Search text")).to_have_value("red & blue")

    search(page, "红色")
    expect(page.locator("#results .notice").first).to_contain_text("only English")


def test_a_picture_is_chosen_dropped_or_pasted(page, index):
    new = tiny.encoded(tiny.picture(200))
    file, upload = {"name": "new.jpg", "mimeType": "image/jpeg", "buffer": new}, base64.b64encode(new).decode()
    for kind in ("choose", "drop", "paste"):
        if kind == "choose":
            page.locator("#search [type=file]").set_input_files(file)
        else:
            page.evaluate(HAND_OVER, [kind, upload])
        expect(summary(page)).to_contain_text("for the picture above")
        assert shown(page) == ids(index, image=new)
        page.locator("#search").get_by_label("Remove the picture").click()
        expect(summary(page)).to_have_text("40 pictures")

    search(page, "blue")
    page.locator("#search [type=file]").set_input_files(file)
    expect(summary(page)).to_contain_text("and the picture above")
    assert shown(page) == ids(index, "blue", image=new)

    page.locator("#search [type=file]").set_input_files(file | {"buffer": b"words"})
    expect(page.locator("#search .notice")).to_contain_text("not a picture")


def test_filters_and_things_to_avoid(page, index, sources):
    page.get_by_label("From", exact=True).fill("2019-06-01")
    expect(summary(page)).to_have_text("1 of 40 pictures")
    page.get_by_label("To", exact=True).fill("2019-06-29")
    expect(summary(page)).to_have_text("None of 40 pictures passes these filters")
    page.go_back()
    page.go_back()
    expect(page.get_by_label("From", exact=True)).to_have_value("")

    page.locator("[name=folder]").select_option(label="colours.tar (37)")
    page.get_by_label("Avoid").fill("blue, green")
    search(page, "red")
    assert shown(page) == ids(index, "red", avoid=["blue", "green"], folder=str(sources[1]))

    tag = next(iter(index.tags()))
    page.locator("[name=tag]").select_option(tag)
    expect(page.locator("#results .notice")).to_have_text("No picture passes the filters.")
    page.locator("[name=folder]").select_option("")
    expect(page.locator("#results .tile")).to_have_count(index.tags()[tag])


def test_viewer_and_more_like_this_by_keyboard(page, index):
    search(page, "green")
    third = index.search("green")[2]
    page.locator("#results .tile").first.focus()
    for key in ("ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("[data-field=path] dd")).to_have_text(third.path.replace(ODD_NAME, ODD_NAME_SHOWN))
    expect(page.locator("[data-field=score] dd")).to_have_text(f"{third.score:.3f}")
    expect(page.locator("#viewer img")).to_have_attribute("src", re.compile(rf"pictures/{third.id}\?size=large"))

    page.keyboard.press("Enter")
    expect(summary(page)).to_contain_text("for the picture above")
    expect(page.locator("#viewer")).to_be_hidden()
    assert (shown(page), page.url.split("?")[1]) == (ids(index, image=third), f"like={third.id}")

    page.go_back()
    expect(summary(page)).to_have_text("The best of 40 pictures for “green”")
    page.keyboard.press("/")
    expect(page.get_by_label("Search text")).to_be_focused()


def test_marks_refine_the_search_at_once(page, index):
    search(page, "marked")
    before, marked = shown(page), page.locator(".unmark")
    page.locator("#results .tile").first.press("b")
    expect(marked).to_have_count(1)
    good = shown(page)[9]
    page.locator("#results .tile").nth(9).click()
    page.locator("#viewer").get_by_label("Good result").click()
    expect(page.locator("#viewer").get_by_label("Good result")).to_have_attribute("aria-pressed", "true")
    expect(marked).to_have_count(2)
    page.keyboard.press("Escape")
    assert index.marks("marked") == {before[0]: False, good: True}
    assert shown(page) == ids(index, "marked") != before

    page.locator(f"#results .votes[data-id='{good}']").get_by_label("Good result").click()
    expect(marked).to_have_count(1)
    marked.click()
    expect(marked).to_have_count(0)
    assert shown(page) == before


def test_one_key_press_is_one_mark(page, index, sources):
    page.locator("[name=folder]").select_option(str(sources[0]))
    search(page, "twins")
    twin = page.locator("#results .tile[data-hit*=twin-]")
    page.locator("#results .tile:not([data-hit*=twin-])").dispatch_event("keydown", {"key": "b", "repeat": True})
    twin.press("g")
    expect(page.locator(".vote.good[aria-pressed=true]")).to_have_count(1)
    assert list(index.marks("twins").values()) == [True, True]
    expect(page.locator(".unmark")).to_have_count(1)


def test_the_page_comes_back_with_its_server(page):
    page.route("**/gradio_api/run/search", lambda route: route.abort(), times=1)
    search(page, "again")


def test_duplicates_lead_to_a_search(page):
    page.get_by_role("tab", name="Duplicates").click()
    expect(page.locator(".twins p")).to_contain_text(["twin-1.jpg", "twin-2.jpg"])
    page.locator(".twins .tile").first.click()
    expect(page.locator("#viewer .votes")).to_be_hidden()
    page.get_by_role("link", name="More like this").click()
    expect(summary(page)).to_contain_text("for the picture above")
    expect(summary(page)).to_be_visible()


def test_progress_shows_until_indexing_is_done(page, indexing):
    indexing.append(Indexing(done=40, total=1200))
    try:
        search(page, "red")
        expect(page.locator("#results .indexing")).to_contain_text("40 of 1,200")
    finally:
        indexing.clear()
    expect(page.locator("#results .indexing")).to_have_count(0)


def test_two_indexes_side_by_side_behind_a_password(browser, index, sources, clip_folder, tmp_path):
    update_index(sources[::-1], tmp_path, model=clip_folder, exact=True)  # So that its ids differ.
    with (
        Index.open(tmp_path, exact=True) as other,
        serving(Library("base", index), Library("tuned", other), password="secret") as address,
        opened(browser, address, http_credentials={"username": "me", "password": "secret"}) as page,
    ):
        page.get_by_label("Search text").fill("red")
        page.keyboard.press("Enter")
        expect(summary(page)).to_contain_text(["red", "red"])
        left, right = "#results section:first-child", "#results section:last-child"
        assert (shown(page, left), shown(page, right)) == (ids(index, "red"), ids(other, "red"))
        places = [[hit.path for hit in each.search("red", top=30)] for each in (index, other)]
        assert page.locator(".move").all_inner_texts().count("new") == len(set(places[1]) - set(places[0]))
        page.wait_for_function(f"document.querySelector('{right} img').naturalWidth > 0")

        page.locator(f"{right} .tile").first.click()
        page.get_by_role("link", name="More like this").click()
        expect(summary(page).first).to_contain_text("the picture above")
        best = other.search("red")[0]
        assert (shown(page, left), shown(page, right)) == (ids(index, image=best), ids(other, image=best))

        page.set_viewport_size({"width": 1024, "height": 720})
        page.get_by_role("tab", name="Classify").click()
        expect(page.locator(".chart dt")).to_have_count(14)
        assert len({chart.bounding_box()["y"] for chart in page.locator(".chart").all()}) == 1

        page.goto("/api/docs")
        expect(page.locator(".opblock")).to_have_count(10)


def test_a_model_that_takes_no_text_says_so(page, model, monkeypatch):
    def refuse(*_, **__):
        raise UserError("This model was tuned on pictures alone; search by <picture>.")

    monkeypatch.setattr(model, "encode_texts", refuse)
    page.get_by_label("Search text").fill("refused")
    page.get_by_label("Search text").press("Enter")
    expect(page.locator("#results .notice")).to_have_text(
        "This model was tuned on pictures alone; search by <picture>."
    )


def test_names_captions_and_queries_stay_text(page):
    page.get_by_alt_text(TRICK).first.click()
    expect(page.locator("[data-field=date] dd")).to_contain_text("June 30, 2019")
    expect(page.locator("[data-field=path] dd")).to_contain_text(ODD_NAME_SHOWN)
    expect(page.locator("[data-field=caption] dd")).to_have_text(TRICK)
    page.keyboard.press("Escape")
    search(page, TRICK)
    page.get_by_role("tab", name="Classify").click()
    page.locator("#labels textarea").fill(f"{TRICK}\ncat")
    page.locator("#classify-button").click()
    expect(page.locator(".chart")).to_contain_text(TRICK)
    assert page.evaluate("window.run") is None


def test_classify_on_a_phone(page, model):
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.get_by_label("Avoid")).to_be_hidden()
    page.get_by_role("button", name="Filters").click()
    expect(page.get_by_label("Avoid")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("tab", name="Classify").click()
    expect(page.locator("#classify-picture .filled")).to_be_visible()
    page.locator("#labels textarea").fill("red\nyellow\n\nblue")
    page.evaluate(HAND_OVER, ["paste", UPLOAD])
    [guesses] = Classifier(["red", "yellow", "blue"], model=model).predict([PICTURE])
    expect(page.locator(".chart dt")).to_have_text([guess.label for guess in guesses])
    expect(page.locator("#search .filled")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.locator("#classify-button").click()
    expect(page.locator(".chart dt").last).to_be_in_viewport()

    page.locator("#labels textarea").fill("red")
    page.locator("#classify-button").click()
    expect(page.locator("#classify-notices")).to_contain_text("at least two labels")
