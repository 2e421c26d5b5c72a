"""Uploading files, and a visitor's recent results."""

import os
from pathlib import Path

import numpy as np
import pytest
import requests
from helpers.support import make_scaled_predictions
from playwright.sync_api import expect

import wormbench

from .actions import (
    LAPTOP,
    MARKUP,
    PARTIAL_LABEL,
    PHONE,
    assert_readable,
    click_button,
    download_file,
    follow_link,
    get_first_fold,
    save_arrays,
    score_file,
    select_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


def test_earlier_results_survive_later_uploads_and_can_be_compared(page, url, small_benchmark):
    page.goto(url)
    results = []
    for factor in (0.3, 0.7):
        results.append(
            wormbench.score(
                save_arrays("same.npz", make_scaled_predictions(small_benchmark, factor)),
                small_benchmark,
            )
        )
        with page.expect_navigation():
            select_file(page, "same.npz")
    scores = [f"{result.score.mean:.4f}" for result in results]
    select_file(page, save_arrays("bad.npz", {"x": np.zeros(3)}))
    expect(page.get_by_role("alert")).to_contain_text("Unknown animals")
    assert not page.locator("#headline").count()
    for score in reversed(scores):
        page.go_back()
        expect(page.locator("#headline")).to_contain_text(score)

    follow_link(page, "Compare with your other files")
    items = page.locator("#recent-results li")
    expect(items).to_contain_text(scores[::-1])
    second_label, first_label = items.get_by_role("link").all_inner_texts()
    assert first_label != second_label
    difference = results[0].score.mean - results[1].score.mean
    verdict = page.locator("#verdict [role=status]")
    expect(verdict).to_contain_text(
        f"{first_label} is worse than {second_label}: {difference:+.6f}"
    )
    page.get_by_label("First").select_option(label=second_label)
    page.get_by_label("Second").select_option(label=first_label)
    expect(verdict).to_contain_text(f"{second_label} is better than {first_label}")

    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    cross_origin = {"Sec-Fetch-Mode": "cors", "Sec-Fetch-Site": "same-site"}
    assert scores[0] in requests.get(page.url, cookies=cookies).text
    assert scores[0] not in requests.get(page.url, cookies=cookies, headers=cross_origin).text
    assert scores[0] not in requests.get(page.url).text


def test_a_new_upload_cancels_pending_requests(page, url, small_benchmark):
    page.goto(url)
    score_file(page, save_arrays("first.npz", make_scaled_predictions(small_benchmark, 0.3)))
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    page.route("**/report.html?*", lambda route: None, times=1)  # never responds
    page.get_by_role("link", name="Download the report").click()
    page.route("**/upload?*", lambda route: None, times=1)
    with page.expect_request("**/upload?*"):
        select_file(page, "first.npz")
    expect(page.locator("#outcome")).to_have_text("Scoring first.npz…")
    score_file(page, save_arrays("second.npz", make_scaled_predictions(small_benchmark)))
    assert "<h1>second on" in download_file(page, "Download the report").read_text("utf-8")
    assert len(downloads) == 1

    Path("big.npz").write_bytes(bytes(6_000_000))
    select_file(page, "big.npz")
    expect(page.locator("#outcome")).to_have_text("big.npz is too large. The limit is 4 MB.")
    page.reload()
    assert not page.locator("#headline").count()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_an_error_is_visible_and_names_the_checkbox(page, url, small_benchmark, viewport):
    page.set_viewport_size(viewport)
    page.goto(url)
    alert = page.get_by_role("alert")
    select_file(page, save_arrays("bad.npz", {MARKUP: np.zeros(3)}))
    expect(alert).to_contain_text(f"Unknown animals: {MARKUP}")
    select_file(page, save_arrays("fold.npz", get_first_fold(small_benchmark)))
    expect(alert).to_contain_text(f'with the option "{PARTIAL_LABEL}".')
    expect(alert).to_be_in_viewport(ratio=0.99)
    page.get_by_label(PARTIAL_LABEL).click()
    expect(page.locator("#headline")).to_contain_text("partial")
    expect(page.get_by_label(PARTIAL_LABEL)).to_be_checked()

    follow_link(page, "Neuron types")
    Path("few.csv").write_text("neuron,type\nAVAL,inter\n")
    for is_partial in (False, True):
        page.get_by_label(PARTIAL_LABEL).set_checked(is_partial)
        select_file(page, "few.csv")
        assert "--" not in alert.inner_text()


def test_a_file_that_changed_after_selection_is_reported(page, url, small_benchmark):
    page.goto(url)
    select_file(page, save_arrays("fold.npz", get_first_fold(small_benchmark)))
    expect(page.get_by_role("alert")).to_contain_text(PARTIAL_LABEL)
    save_arrays("fold.npz", get_first_fold(small_benchmark))
    os.utime("fold.npz", (1e9, 1e9))
    page.get_by_label(PARTIAL_LABEL).click()
    expect(page.get_by_role("alert")).to_contain_text("fold.npz has changed since you chose it")
    score_file(page, "fold.npz")


def test_long_file_names_stay_distinct(page, url, small_benchmark):
    page.set_viewport_size(PHONE)
    page.goto(url)
    names = [f"{'sweep_lr0.001_' * 8}seed{seed}" for seed in (0, 1)]
    for name in names:
        score_file(page, save_arrays(f"{name}.npz", make_scaled_predictions(small_benchmark)))
    assert_readable(page)
    follow_link(page, "Your results")
    expect(page.locator("#recent-results a")).to_have_text(names[::-1])
    assert_readable(page)


def test_permuted_columns_get_a_hint(page, url, small_benchmark):
    page.goto(url)
    reversed_columns = {
        name: values[:, ::-1] for name, values in make_scaled_predictions(small_benchmark).items()
    }
    score_file(page, save_arrays("reversed.npz", reversed_columns))
    expect(page.locator("#result .banner", has_text="column").first).to_be_visible()


def test_every_form_works_without_the_script(scriptless_page, url, store, small_benchmark):
    page = scriptless_page
    page.goto(url)
    click_button(page, "Score the file")
    expect(page.get_by_role("alert")).to_have_text("Choose a file to score.")
    page.get_by_label(PARTIAL_LABEL).check()
    Path("big.npz").write_bytes(bytes(30_000_000))
    select_file(page, "big.npz")
    click_button(page, "Score the file")
    expect(page.get_by_role("alert")).to_contain_text("over the limit of 4 MB")
    click_button(page, "Score the example")
    submit_listing(page, "Example")
    page.get_by_label(PARTIAL_LABEL).check()
    select_file(page, save_arrays("fold.npz", get_first_fold(small_benchmark)))
    click_button(page, "Score the file")
    expect(page.get_by_label(PARTIAL_LABEL)).to_be_checked()
    animal_id = small_benchmark.split(0)[1][-1].id
    page.locator("[name=Animal]").select_option(animal_id)
    click_button(page, "Show")
    expect(page.locator("#traces")).to_contain_text(animal_id)
    submit_listing(page, "Fold")
    assert {entry.name for entry in store.read_entries()} == {"Example", "Fold"}

    follow_link(page, "Your results")
    page.get_by_label("First").select_option(index=1)
    page.get_by_label("Second").select_option(index=2)
    click_button(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text("+0.000000")
    follow_link(page, "Leaderboard")
    page.get_by_label("Search").fill("Example")
    click_button(page, "Apply")
    page.get_by_label("First").select_option("Example")
    page.get_by_label("Second").select_option("Fold")
    click_button(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text("Fold (partial)")
    expect(page.locator("#rows tbody")).to_have_count(1)
    follow_link(page, "How to submit")
    expect(page.locator("#client")).to_contain_text(f'Client("{url}")')
