"""The pages on the official data, where the board has references."""

import re
from itertools import combinations

import numpy as np
import pytest
from helpers.support import ROOT, make_scaled_predictions, run_cli_json
from playwright.sync_api import expect

import wormbench
from wormbench.core.task_registry import get_main_task_name

from .actions import (
    LAPTOP,
    PARTIAL_LABEL,
    PHONE,
    assert_readable,
    follow_link,
    get_chart_data,
    get_first_fold,
    save_arrays,
    score_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_finding_and_the_headline_are_readable(
    page, official_url, official_benchmark, viewport
):
    page.set_viewport_size(viewport)
    page.goto(official_url)
    findings = (ROOT / "docs/findings/README.md").read_text("utf-8")
    question, conclusion = page.locator("#finding b").inner_text().split("? ")
    assert question.startswith("Does the wiring") and conclusion in findings
    assert get_chart_data(page, "#finding")[0]["name"] == "random"
    assert_readable(page)
    score_file(page, save_arrays("mine.npz", make_scaled_predictions(official_benchmark)))
    expect(page.locator("#headline")).to_be_in_viewport(ratio=0.99)
    assert get_chart_data(page, "#explorer")
    assert_readable(page)


def test_the_result_page_and_the_board_agree(
    page, official_server, official_url, official_benchmark
):
    expected = wormbench.score(
        save_arrays("mine.npz", make_scaled_predictions(official_benchmark)), official_benchmark
    )
    references = wormbench.references(official_benchmark)
    page.goto(official_url)
    score_file(page, "mine.npz")
    headline = page.locator("#headline")
    expect(headline).to_contain_text(f"self-reported score of {expected.score.mean:.4f} R²")
    expect(headline).to_contain_text("worse than the best model, ")
    expect(headline).to_contain_text("worse than Published GNN (connectome)")
    verdicts = {name: wormbench.compare(expected, run).verdict for name, run in references.items()}
    for name, verdict in verdicts.items():
        line = page.locator(".forest details", has_text=f" {name} scores")
        expect(line.locator(".verdict")).to_contain_text(verdict)
    labels = [label.casefold() for label in page.locator(".forest .name").all_text_contents()]
    assert len(set(labels)) == len(labels)
    rank = 1 + list(verdicts.values()).count("worse")
    expect(headline).to_contain_text(f"would rank {rank} of {len(references) + 1} ")

    reference_title = "Published GNN (connectome)"
    submit_listing(page, reference_title)
    expect(headline).to_contain_text(f"ranks {rank} of {len(references) + 1} ")
    follow_link(page, "the leaderboard")
    expect(page.locator("tr", has_text="=about").locator(".rank")).to_have_text(str(rank))
    entries = run_cli_json("board", "list", "--store", official_server.store_directory)
    assert [entry["rank"] for entry in entries if entry["name"] == reference_title] == [rank]
    options = page.get_by_label("First").locator("option").all_inner_texts()
    assert len(set(options)) == len(options)
    # A string would also match the reference's option, by its label.
    option = page.query_selector(f'[name=first] option[value="{reference_title}"]')
    page.get_by_label("First").select_option(element=option)
    page.get_by_label("Second").select_option("published/gnn_connectome")
    verdict = page.locator("#verdict [role=status]").inner_text()
    first_label, second_label = re.match("(.*) is worse than (.*?): ", verdict).groups()
    assert first_label != second_label


def test_a_partial_file_is_shown_beside_scores_on_the_same_animals(
    page, official_url, official_benchmark
):
    predictions = get_first_fold(official_benchmark)
    page.goto(official_url)
    page.get_by_label(PARTIAL_LABEL).check()
    score_file(page, save_arrays("fold.npz", predictions))
    ridge = wormbench.references(official_benchmark)["baseline/ridge-connectome"]
    expected = np.mean([ridge.per_unit[animal_id] for animal_id in predictions])
    expect(page.locator("#comparisons")).to_contain_text(f"ridge-connectome scores {expected:.4f}")


def test_the_board_folds_filters_and_sorts_references(page, official_url, official_benchmark):
    references = wormbench.references(official_benchmark)
    page.goto(f"{official_url}board")
    visible_rows = page.locator(".board tbody tr:visible")
    entries = run_cli_json(
        "board", "list", "--task", get_main_task_name(), "--dataset", "wormbench"
    )
    ranks = {entry["name"]: str(entry["rank"]) for entry in entries}
    assert visible_rows.count() < len(references) / 3
    gnn = page.locator("tbody", has_text="published/gnn_connectome")
    gain = wormbench.compare("published/gnn_connectome", "published/gnn_none").mean
    expect(gnn.locator("tr:visible")).to_contain_text(f"{gain:+.4f} over no edges: better")
    expect(gnn.locator("tr:visible")).to_contain_text("over 3 shuffles: tied")
    gnn.locator("summary").click()
    nearest = gnn.locator("tr:visible", has_text="nearest neighbours")
    expect(nearest.locator(".rank")).to_have_text(ranks["published/gnn_geometry"])
    ridge = page.locator("tr:visible", has_text="baseline/ridge-connectome")
    source_url = ridge.get_by_role("link").evaluate("link => link.href")
    assert "class Ridge" in page.request.get(source_url).text()
    seconds = references["baseline/ridge-connectome"].provenance.seconds
    assert any(seconds in trace["x"] for trace in get_chart_data(page, "#rows"))

    page.get_by_label("Sort by").select_option("cost")
    expect(visible_rows.first).to_contain_text("Persistence")
    page.get_by_label("Status").select_option("published")
    page.get_by_label("Search").fill("NO edges")
    expect(visible_rows).to_have_count(1)
    page.reload()
    expect(visible_rows).to_contain_text(["published/gnn_none"])
    page.get_by_label("Search").fill("no such model")
    expect(page.locator("#rows")).to_contain_text("No entry matches")


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_chart_labels_do_not_overlap_and_follow_the_theme(page, url, viewport):
    page.set_viewport_size(viewport)
    page.goto(f"{url}board?task=classify")
    get_chart_data(page, "#rows")
    assert_readable(page)
    labels = page.locator(".textpoint text:visible")
    boxes = labels.evaluate_all("labels => labels.map((label) => label.getBoundingClientRect())")
    assert len(boxes) >= 5
    for a, b in combinations(boxes, 2):
        horizontal_gap = max(a["left"] - b["right"], b["left"] - a["right"])
        vertical_gap = max(a["top"] - b["bottom"], b["top"] - a["bottom"])
        assert max(horizontal_gap, vertical_gap) >= 0
    for scheme, color in {"dark": "rgb(255, 255, 255)", "light": "rgb(0, 0, 0)"}.items():
        page.emulate_media(color_scheme=scheme)
        for selector in (".xtick text", ".xtitle", ".legendtext", ".textpoint text"):
            expect(page.locator(selector).first).to_have_css("fill", color)
