"""The leaderboard page, on simulated data."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from helpers.support import ROOT, make_scaled_predictions
from playwright.sync_api import expect

import wormbench
from wormbench import Result

from .actions import (
    LAPTOP,
    MARKUP,
    PHONE,
    assert_readable,
    click_button,
    download_file,
    follow_link,
    get_first_fold,
    save_arrays,
    score_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


def find_row(page, name):
    return page.locator("tr", has=page.get_by_text(name, exact=True).and_(page.locator("b")))


def test_caveats_are_shown_and_the_layout_holds(page, url, store, small_benchmark):
    base_result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    with_gaps = make_scaled_predictions(small_benchmark)
    with_gaps[small_benchmark.animals[0].id][:50] = np.nan
    provenance = replace(base_result.provenance, unknown_training=True)
    results = {
        "W" * 60: wormbench.score(make_scaled_predictions(small_benchmark, 1e30), small_benchmark),
        "gaps": wormbench.score(with_gaps, small_benchmark),
        "part": wormbench.score(get_first_fold(small_benchmark), small_benchmark, partial=True),
        "unknown": replace(base_result, status="checked", provenance=provenance),
    }
    for name, result in results.items():
        store.add(result, name, "W" * 500)
    store.add(base_result, "big", "x", code="https://example.org/big", pretraining="the web")
    page.goto(url)
    targets = {
        animal.id: np.roll(animal.x, -small_benchmark.horizon, 0)
        for animal in small_benchmark.animals
    }
    score_file(page, save_arrays("leak.npz", targets))
    expect(page.locator("#headline")).to_contain_text("has a suspect score")
    expect(page.locator("#headline")).not_to_contain_text("would rank")
    expect(page.locator("#listing")).to_contain_text("public, as suspect, without a rank")
    submit_listing(page, MARKUP)
    follow_link(page, "Leaderboard")

    leak = wormbench.score("leak.npz", small_benchmark)
    expect(find_row(page, MARKUP)).to_contain_text(leak.notes[0])
    expect(find_row(page, "gaps")).to_contain_text(f"{results['gaps'].filled:,} filled")
    expect(find_row(page, "unknown")).to_contain_text("training data unknown")
    code_link = find_row(page, "big").get_by_role("link")
    expect(code_link).to_have_attribute("href", "https://example.org/big")
    for viewport in (PHONE, {"width": 1030, "height": 800}, LAPTOP):
        page.set_viewport_size(viewport)
        assert_readable(page)

    page.get_by_label("First").select_option(MARKUP)
    page.get_by_label("Second").select_option("part")
    expect(page.locator("#verdict [role=status]")).to_contain_text(
        f"{MARKUP} (suspect) is not distinguishable from part (partial):"
    )
    shared_score = np.mean([leak.per_unit[unit] for unit in results["part"].per_unit])
    expect(page.locator("#verdict")).to_contain_text(f"{shared_score:.4f} on what both cover")

    titles = page.locator("#rows h2")
    expect(titles).to_have_text(["Published, or run by us", "Self-reported", "Not ranked"])
    page.get_by_label("Rank self-reported entries with the rest").check()
    expect(titles).to_have_text(["All entries", "Not ranked"])
    lines = download_file(page, "(CSV)").read_text("utf-8-sig").splitlines()
    rows = {row["name"]: row for row in csv.DictReader(lines)}
    assert rows["big"]["group"] == "All entries"
    assert rows[MARKUP]["description"].startswith("'=")
    page.get_by_label("Pretrained").select_option("yes")
    expect(page.locator("#rows td.pretrained")).to_have_text(["yes: the web"])


def test_sorting_keeps_the_comparison_and_all_rows(page, url, store, small_benchmark):
    result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    for index in range(52):
        store.add(result, f"entry {index:02}", "x")
    page.goto(f"{url}board")
    rows = page.locator("#rows tbody")
    expect(rows).to_have_count(50)
    page.get_by_label("First").select_option("entry 01")
    page.get_by_label("Second").select_option("entry 02")
    click_button(page, "Show 2 more")
    click_button(page, "Model")
    expect(page.get_by_label("Sort by")).to_have_value("name")
    expect(rows).to_have_count(52)
    with page.expect_response("**/board?*sort=cost*"):
        page.get_by_label("Sort by").select_option("cost")
    page.reload()
    expect(rows).to_have_count(52)
    expect(page.locator("#verdict")).to_contain_text("entry 01 is tied with entry 02")


def test_checked_runs_under_different_names_both_have_a_row(page, url, store, small_benchmark):
    result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    run = replace(result, status="checked", provenance=replace(result.provenance, code="a" * 64))
    for name in ("Ada's run", "Bo's run"):
        store.add(run, name, "x")
    page.goto(f"{url}board")
    expect(page.locator("#rows tbody tr:visible th b")).to_have_text(["Ada's run", "Bo's run"])


def test_an_implausibly_high_upload_gets_a_reason_in_place_of_a_rank(
    page, url, store, small_benchmark
):
    store.add(
        replace(
            wormbench.score(make_scaled_predictions(small_benchmark, 0), small_benchmark),
            status="checked",
        ),
        "Zeros",
        "x",
    )
    page.goto(url)
    score_file(page, save_arrays("high.npz", make_scaled_predictions(small_benchmark)))
    expect(page.locator("#headline")).to_contain_text("implausibly far above the best checked")
    expect(page.locator("#headline")).not_to_contain_text("would rank")
    submit_listing(page, "High")
    follow_link(page, "the leaderboard")
    expect(find_row(page, "High")).to_contain_text("implausibly far above")
    expect(find_row(page, "High").locator(".rank")).to_be_empty()


def test_too_few_units_give_no_rank_and_no_verdict(page, url, store):
    page.goto(f"{url}?task=rollout")
    click_button(page, "Score the example")
    expect(page.locator("#headline")).to_contain_text("too few sequences for ranks")
    assert not page.locator("#headline .better, #headline .worse").count()
    expect(page.locator(".forest .verdict").first).to_contain_text("too few")


def test_a_single_seed_tie_is_explained(page, url, store, small_benchmark):
    provenance = Result.load(ROOT / "baselines/results/forecast/gnn-connectome.json").provenance
    result = wormbench.score(make_scaled_predictions(small_benchmark, 0.3), small_benchmark)
    store.add(replace(result, status="checked", provenance=provenance), "Trained", "x")
    page.goto(url)
    score_file(page, save_arrays("close.npz", make_scaled_predictions(small_benchmark, 0.3001)))
    expect(page.locator(".forest .verdict").first).to_contain_text("tied (one seed)")
    expect(page.locator("#seed-explanation")).to_contain_text("another training seed")
