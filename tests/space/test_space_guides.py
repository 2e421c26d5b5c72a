"""Each task's guide, the manual and the downloadable report."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers.support import make_scaled_predictions, run_cli, run_cli_json, run_python
from playwright.sync_api import expect

import wormbench
from wormbench.core.task_registry import list_builtin_tasks

from .actions import (
    MARKUP,
    PHONE,
    click_button,
    download_file,
    follow_link,
    save_arrays,
    score_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


@pytest.mark.parametrize("task", list_builtin_tasks())
def test_each_guide_leads_to_a_listed_result(page, url, store, task, small_benchmark, release_path):
    harness = wormbench.task(task)
    datasets = {"rollout": release_path, "classify": None}
    benchmark = harness.load(datasets[task]) if task in datasets else small_benchmark
    page.goto(url)
    follow_link(page, harness.metadata.title)
    follow_link(page, "How to submit")
    file_names = page.locator("#files a").all_inner_texts()
    *_, example = (download_file(page, name) for name in file_names)
    code = "\n".join(page.locator("#code, #client").all_inner_texts())
    record = json.loads(
        run_python(f"{code}\nimport json; print(json.dumps(result))").splitlines()[-1]
    )
    assert (
        record
        == harness.score(f"submission{harness.metadata.prediction_suffix}", benchmark).to_dict()
    )
    if task != "rollout":  # its targets are not among the downloads
        assert run_cli_json(*page.locator("#command").inner_text().split()[1:]) == record
        expect(page.locator("#terms")).to_contain_text("Fold")

    follow_link(page, "Score")
    click_button(page, "Score the example")
    expected = harness.score(example, benchmark)
    assert json.loads(download_file(page, "Download the result").read_text()) == expected.to_dict()
    report = download_file(page, "Download the report").read_text("utf-8")
    assert f"{expected.score.mean:.4f}" in report or f"{expected.score.mean:.6f}" in report
    assert store.read_entries() == []
    submit_listing(page, "Same name")
    follow_link(page, "the leaderboard")
    expect(page.locator("#rows tbody")).to_contain_text([f"{expected.score.mean:.4f}"])


def test_the_rollout_guide_offers_exactly_the_training_sequences(page, url, release_path):
    benchmark = wormbench.rollout.load(release_path)
    page.goto(f"{url}guide?task=rollout")
    training = np.load(download_file(page, "training.npz"))
    indices = benchmark.split["train"]
    expected = np.concatenate([benchmark.tensor[index] for index in indices]).transpose(0, 2, 1)
    assert np.array_equal(training["chunks"], expected)
    assert not set(training["sequenceId"]) & set(benchmark.get_start_keys()[0])


def test_a_third_party_task_gets_the_pages(page, url, store, small_benchmark):
    page.goto(url)
    follow_link(page, "Smoothness")
    follow_link(page, "How to submit")
    animal_ids = [animal.id for animal in small_benchmark.animals]
    assert np.load(download_file(page, "halves.npz")).files == animal_ids
    follow_link(page, "Score")
    predictions = dict.fromkeys(animal_ids, np.zeros(len(small_benchmark.neurons)))
    score_file(page, save_arrays("file.npz", predictions))
    assert "−MAE" in download_file(page, "Download the report").read_text("utf-8")
    store.add(
        wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark),
        "Same name",
        "on another board",
    )
    submit_listing(page, "Same name")
    follow_link(page, "the leaderboard")
    expect(page.locator("#rows tbody")).to_have_count(1)


def test_the_guide_defines_its_terms_and_offers_the_wiring_and_the_package(
    page, url, small_benchmark
):
    page.goto(f"{url}guide")
    expect(page.locator("#terms dt")).to_contain_text(["T", "K", "Fold"])
    graphs = np.load(download_file(page, "graphs.npz"))
    assert np.array_equal(graphs["shuffled:1/gap"], small_benchmark.graph("shuffled:1").gap)
    expect(page.locator("main")).to_contain_text(f"{small_benchmark.period:.2g} s")
    expect(page.locator("main")).to_contain_text(", ".join(small_benchmark.neurons))
    with zipfile.ZipFile(download_file(page, "a wheel for pip")) as wheel:
        assert "wormbench/harness.py" in wheel.namelist()
    operator_link = page.get_by_role("link", name="The operator")
    expect(operator_link).to_have_attribute("href", "mailto:operator@example.org")
    page.get_by_role("link", name="The manual lists").click()
    expect(page.locator(":target")).to_have_text("Verify an entry")


def test_the_manual_starts_with_the_tutorial_and_has_no_dead_link(page, url):
    page.goto(url)
    follow_link(page, "The manual")
    links = page.locator("article a")
    expect(links.first).to_have_attribute("href", "docs/tutorial.md")
    read_urls = "links => links.map((link) => link.href.split('#')[0])"
    targets = set()
    for page_url in links.evaluate_all(read_urls):
        page.goto(page_url)
        assert page.title().startswith(page.locator("h1").first.inner_text())
        assert ":::" not in page.locator("article").inner_text()
        targets.update(links.evaluate_all(read_urls))
    assert "" not in targets
    assert all(page.request.get(target).ok for target in targets if target.startswith(url))


def test_pages_have_distinct_titles_and_errors_are_pages(page, url):
    titles = set()
    for path in ("", "board", "guide", "results", "board?task=infer", "manual/"):
        page.goto(url + path)
        titles.add(page.title())
    assert len(titles) == 6
    for path in ("bord", "a/b/c", "manual/docs/x.md", "board?task=x", "board?unfold=x", "upload"):
        assert page.goto(url + path).status in (404, 405, 422)
        expect(page.get_by_role("alert")).to_be_visible()
    page.goto(f"{url}a/b/c")
    follow_link(page, "Leaderboard")
    expect(page.get_by_label("Search")).to_be_visible()


def test_the_report_escapes_text_and_is_readable_on_a_phone(
    page, small_benchmark, small_dataset_path
):
    file_name = save_arrays(f"{MARKUP}.npz", make_scaled_predictions(small_benchmark))
    run_cli("score", file_name, "--data", small_dataset_path, "--report", "report.html")
    page.set_viewport_size(PHONE)
    page.goto(Path("report.html").resolve().as_uri())
    expect(page.locator("h1")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    # A figure's unit is the point, and its tick labels measure 9 points.
    label_pixels = page.locator("svg").evaluate_all(
        "figures => figures.map((svg) => 9 * svg.clientWidth / svg.viewBox.baseVal.width)"
    )
    assert len(label_pixels) >= 5 and min(label_pixels) >= 11
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
