"""The page's main paths, in headless Chromium."""

import json
import os
import shutil
import sys

import pytest
import tiny
from playwright.sync_api import expect, sync_playwright
from test_web import PICTURE, UPLOAD, serving

from mmretrieval import Classifier, Index, update_index

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")

TRICK = "<img src=x onerror=window.run=1>'\"${window.run=1}{{7*7}}"
# Only Linux takes such a file name.
ODD_NAME, ODD_NAME_SHOWN = (os.fsdecode(b"<b>\xff"), "<b>\\udcff") if sys.platform == "linux" else ("odd", "odd")
FILE = {"name": "upload.jpg", "mimeType": "image/jpeg", "buffer": PICTURE}
HAND_OVER = """([kind, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (char) => char.charCodeAt(0))], "a.jpg"));
    const event = kind === "drop"
        ? new DragEvent(kind, { dataTransfer: transfer }) : new ClipboardEvent(kind, { clipboardData: transfer });
    document.dispatchEvent(event);
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def index(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("library")
    tiny.picture(100).save(folder / f"{ODD_NAME}.jpg")
    (folder / f"{ODD_NAME}.txt").write_text(TRICK)
    sources = [folder / f"{ODD_NAME}.jpg", tiny.write_colour_shard(folder / "colours.tar", 49)]
    update_index(sources, folder / "index", model=model)
    with Index.open(folder / "index", model=model) as opened:
        yield opened


@pytest.fixture(scope="module")
def address(index):
    with serving(index) as address:
        yield address


@pytest.fixture(scope="module")
def browser(address):
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_context(base_url=address)


@pytest.fixture
def page(browser, address):
    """The open page. Every test also checks that it asked no other host and that no script failed."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.goto("/")
    expect(page.locator(".tile")).to_have_count(40)
    yield page
    page.close()
    assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []
    assert errors == []


def search(page, text):
    page.get_by_label("Search text").fill(text)
    page.get_by_label("Search text").press("Enter")
    expect(page.locator(".summary")).to_contain_text(text)


def shown(page):
    hits = page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.dataset.hit)")
    return [json.loads(hit)["id"] for hit in hits]


def ids(index, *text, top=40, **query):
    return [hit.id for hit in index.search(*text, top=top, **query)]


def test_text_search_load_more_and_bookmark(page, index):
    search(page, "red & blue")
    assert shown(page) == ids(index, "red & blue")
    page.wait_for_function("document.querySelector('.tile img').naturalWidth > 0")

    page.get_by_label("Search text").fill("typed, but not searched for")
    page.get_by_role("button", name="Load more").click()
    expect(page.locator(".tile").nth(40)).to_be_focused()
    assert shown(page) == ids(index, "red & blue", top=50)
    expect(page.get_by_role("button", name="Load more")).to_be_hidden()

    assert page.url.endswith("/?q=red+%26+blue")
    page.reload()
    expect(page.locator(".summary")).to_contain_text("red & blue")
    expect(page.get_by_label("Search text")).to_have_value("red & blue")

    search(page, "红色")
    expect(page.locator("#results .notice")).to_contain_text("only English")


def test_a_picture_is_chosen_dropped_or_pasted(page, index):
    for kind in ("choose", "drop", "paste"):
        if kind == "choose":
            page.locator("#search-picture input").set_input_files(FILE)
        else:
            page.evaluate(HAND_OVER, [kind, UPLOAD])
        expect(page.locator(".summary")).to_contain_text("for the picture above")
        assert shown(page) == ids(index, image=PICTURE)
        page.get_by_label("Remove the picture").click()
        expect(page.locator(".summary")).to_have_text("50 pictures")

    search(page, "blue")
    page.locator("#search-picture input").set_input_files(FILE)
    expect(page.locator(".summary")).to_contain_text("and the picture above")
    assert shown(page) == ids(index, "blue", image=PICTURE)

    page.locator("#search-picture input").set_input_files(FILE | {"buffer": b"words"})
    expect(page.locator("#search-picture .notice")).to_contain_text("not a picture")


def test_viewer_and_more_like_this_by_keyboard(page, index):
    search(page, "green")
    second = index.search("green")[1]
    for key in ("Tab", "Tab", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("[data-field=path] dd")).to_have_text(second.path.replace(ODD_NAME, ODD_NAME_SHOWN))
    expect(page.locator("[data-field=score] dd")).to_have_text(f"{second.score:.3f}")
    expect(page.locator("#viewer img")).to_have_js_property("src", f"{page.url.split('?')[0]}api/pictures/{second.id}")

    page.keyboard.press("Enter")
    expect(page.locator(".summary")).to_contain_text("for the picture above")
    expect(page.locator("#viewer")).to_be_hidden()
    assert (shown(page)[0], page.url.split("?")[1]) == (second.id, f"like={second.id}")

    page.go_back()
    expect(page.locator(".summary")).to_have_text("The best of 50 pictures for “green”")


def test_names_captions_and_queries_stay_text(page):
    page.locator(".tile").first.click()
    expect(page.locator("[data-field=path] dd")).to_contain_text(ODD_NAME_SHOWN)
    expect(page.locator("[data-field=caption] dd")).to_have_text(TRICK)
    page.keyboard.press("Escape")
    search(page, TRICK)
    page.get_by_role("tab", name="Classify").click()
    page.locator("#labels textarea").fill(f"{TRICK}\ncat")
    page.locator("#classify-button").click()
    expect(page.locator("#chart")).to_contain_text(TRICK)
    assert page.evaluate("window.run") is None


def test_classify_on_a_phone(page, model):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("tab", name="Classify").click()
    expect(page.locator("#chart .bar")).to_have_count(7)
    page.locator("#labels textarea").fill("red\nyellow\n\nblue")
    page.evaluate(HAND_OVER, ["paste", UPLOAD])
    [guesses] = Classifier(["red", "yellow", "blue"], model=model).predict([PICTURE])
    expect(page.locator("#chart dt")).to_have_text([guess.label for guess in guesses])
    expect(page.locator("#search-picture .filled")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.locator("#labels textarea").fill("red")
    page.locator("#classify-button").click()
    expect(page.locator("#classify-notices")).to_contain_text("at least two labels")
