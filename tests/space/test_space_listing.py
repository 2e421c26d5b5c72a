"""Listing a result, and withdrawing it."""

import pytest
import requests
from helpers.support import make_scaled_predictions
from playwright.sync_api import expect

import wormbench
from wormbench.leaderboard.store import denies_pretraining

from .actions import (
    MARKUP,
    click_button,
    fill_listing_form,
    follow_link,
    save_arrays,
    score_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


@pytest.fixture
def result_page(page, url, store, small_benchmark):
    page.goto(url)
    score_file(page, save_arrays("mine.npz", make_scaled_predictions(small_benchmark)))
    return page


def test_a_result_is_listed_once_and_a_name_is_not_reused(result_page, store):
    page = result_page
    fill_listing_form(page, MARKUP)
    page.get_by_role("button", name="List my result").dblclick()
    expect(page.locator("#listing")).to_contain_text(f"Listed as {MARKUP}")
    fields = {"name": "Other", "description": "x", "pretrained": "no"}
    assert requests.post(page.url.replace("/?", "/list?"), fields).ok
    assert [entry.name for entry in store.read_entries()] == [MARKUP]

    with page.expect_navigation():
        page.get_by_role("button", name="Score the example").click()
    submit_listing(page, MARKUP)
    expect(page.get_by_role("alert")).to_contain_text("is taken")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("Description")).to_have_value(f"=about {MARKUP}")


def test_pretraining_is_an_explicit_answer(result_page, store):
    page = result_page
    submit_listing(page, "Mine", "Yes", "No pretraining")
    expect(page.get_by_role("alert")).to_contain_text("Say what the model was pretrained on")
    submit_listing(page, "Mine", "No", "ImageNet")
    expect(page.get_by_role("alert")).to_contain_text("Answer Yes, or clear that field")
    assert store.read_entries() == []
    submit_listing(page, "Mine", "No", "N/A")
    follow_link(page, "the leaderboard")
    expect(page.locator("td.pretrained")).to_have_text("no")


def test_only_a_whole_denial_denies_pretraining():
    for statement in ("none", "No.", "N/A", "n.a.", "No pretraining", "not pre-trained", "-"):
        assert denies_pretraining(statement)
    for statement in ("Nonesuch corpus", "no worms, only mice", "ImageNet", "线虫"):
        assert not denies_pretraining(statement)


def test_an_entrant_withdraws_only_their_own_entry(result_page, url, store, small_benchmark):
    page = result_page
    store.add(
        wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark),
        "Operator's",
        "has no withdrawal key",
    )
    submit_listing(page, "Mine", "Yes", "the wrong data")
    result_url = page.url
    follow_link(page, "Withdraw this entry")
    withdrawal_url = page.url
    key = withdrawal_url.partition("key=")[2]
    assert not any(key in path.read_text() for path in store.directory.glob("*.json"))
    stored_digest = next(filter(None, (entry.withdrawal_digest for entry in store.read_entries())))
    for wrong_key in ("", stored_digest):
        assert requests.post(f"{url}withdraw?key={wrong_key}").status_code == 404
    assert len(store.read_entries()) == 2
    click_button(page, "Withdraw my entry")
    expect(page.get_by_role("status")).to_contain_text("Mine is no longer on the leaderboard")
    assert [entry.name for entry in store.read_entries()] == ["Operator's"]
    page.goto(withdrawal_url)
    expect(page.get_by_role("alert")).to_contain_text("may be withdrawn already")

    page.goto(result_url)
    submit_listing(page, "Mine", "Yes", "the right data")
    follow_link(page, "the leaderboard")
    expect(page.locator("td.pretrained")).to_have_text("yes: the right data")


def test_an_unwritable_store_and_a_removed_entry_are_reported(result_page, store):
    page = result_page
    store.directory.write_text("a file in place of the directory")
    submit_listing(page, "Mine")
    expect(page.get_by_role("alert")).to_contain_text("cannot write to its leaderboard")
    store.directory.unlink()
    click_button(page, "List my result")
    expect(page.locator("#listing")).to_contain_text("Listed as Mine")
    store.remove("Mine")
    page.reload()
    expect(page.locator("#listing")).to_contain_text("your result is private")
