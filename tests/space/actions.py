"""User actions and measurements on a Playwright page or frame."""

from pathlib import Path

import numpy as np
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=document.title='run'>"
LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 844}
PARTIAL_LABEL = "The file holds only some folds"


def save_arrays(file_name, arrays):
    np.savez(file_name, **arrays)
    return file_name


def get_first_fold(benchmark):
    return {animal.id: 0.7 * animal.x for animal in benchmark.split(0)[1]}


def select_file(page, file_name):
    page.set_input_files("input[type=file]", file_name)


def score_file(page, file_name):
    select_file(page, file_name)
    expect(page.locator("#headline")).to_contain_text(f"Your file {Path(file_name).stem} has")
    page.wait_for_load_state()


def follow_link(page, label):
    with page.expect_navigation():
        page.get_by_role("link", name=label, exact=True).first.click()


def click_button(page, label):
    with page.expect_navigation():
        page.get_by_role("button", name=label).first.click()


def download_file(page, label, frame=None):
    with page.expect_download() as download:
        (frame or page).get_by_role("link", name=label).first.click()
    path = Path(download.value.suggested_filename)
    download.value.save_as(path)
    return path


def fill_listing_form(page, name, pretrained="No", details=""):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Description").fill(f"=about {name}")
    page.get_by_label(pretrained, exact=True).check()
    page.get_by_label("If so, on what?").fill(details)


def submit_listing(page, name, pretrained="No", details=""):
    fill_listing_form(page, name, pretrained, details)
    click_button(page, "List my result")


def get_chart_data(page, selector):
    """Wait until Plotly has rendered the chart inside `selector`, and return its traces."""
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    chart = page.locator(f"{selector} .chart")
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".xtick").first).to_be_visible()
    return chart.evaluate("chart => chart.data")


def assert_readable(page):
    """Assert that nothing overflows, no text is under 11 px and no short word is split."""
    problems = page.evaluate(r"""() => {
        const problems = document.documentElement.scrollWidth > innerWidth ? ["overflow"] : [];
        const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        while (walker.nextNode()) {
            const node = walker.currentNode;
            if (!node.data.trim() || !node.parentElement.checkVisibility()) continue;
            if (parseFloat(getComputedStyle(node.parentElement).fontSize) < 11) problems.push(node.data);
            for (const word of node.data.matchAll(/\b[A-Za-z]{2,16}\b/g)) {
                const range = new Range();
                range.setStart(node, word.index);
                range.setEnd(node, word.index + word[0].length);
                if (range.getClientRects().length > 1) problems.push(word[0]);
            }
        }
        return problems;
    }""")  # noqa: E501
    assert problems == [], problems
