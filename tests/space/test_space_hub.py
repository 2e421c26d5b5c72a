"""The app as the Hub serves it: behind a proxy, in a cross-site frame, and with sign-in."""

import http.client
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
import requests
from helpers.space_server import (
    create_frame_handler,
    create_openid_handler,
    create_proxy_handler,
    find_free_port,
    start_server,
    start_space,
)
from helpers.support import make_scaled_predictions, run_cli, run_python, serve_http
from playwright.sync_api import expect

import wormbench
from wormbench.leaderboard.store import Leaderboard

from .actions import (
    click_button,
    download_file,
    follow_link,
    get_chart_data,
    save_arrays,
    score_file,
    submit_listing,
)

pytestmark = pytest.mark.xdist_group("space")


@pytest.fixture(scope="module")
def public_url(small_dataset_path, tmp_path_factory):
    """Start the staged app.py behind a proxy."""
    directory = tmp_path_factory.mktemp("hub")
    run_cli(
        "publish",
        "lab",
        "--data",
        small_dataset_path,
        "--name",
        "toy",
        "--dry-run",
        directory / "out",
    )
    (directory / "bucket").mkdir()
    environment = os.environ | {
        "WORMBENCH_DATA": str(small_dataset_path),
        "WORMBENCH_STORE": "bucket",
        "GRADIO_SERVER_PORT": str(find_free_port()),
        "SPACE_ID": "lab/toy",
    }
    command = [sys.executable, "out/space/app.py"]
    with (
        start_server(command, env=environment, cwd=directory) as (url, _),
        serve_http(create_proxy_handler(url)) as proxy_url,
    ):
        yield f"{proxy_url}/"


def test_the_pages_work_in_a_cross_site_frame(page, public_url, small_benchmark):
    expected = wormbench.score(
        save_arrays("submission.npz", make_scaled_predictions(small_benchmark)), small_benchmark
    )

    def get_frame():
        frame = page.query_selector("iframe").content_frame()
        expect(frame.locator("#upload")).to_be_visible()
        frame.wait_for_load_state()
        return frame

    with serve_http(create_frame_handler(public_url)) as hub_url:
        page.goto(hub_url.replace("127.0.0.1", "localhost"))
        frame = get_frame()
        score_file(frame, "submission.npz")
        assert get_chart_data(frame, "#explorer")
        record = json.loads(download_file(page, "Download the result", frame).read_text())
        assert record == expected.to_dict()

        page.reload()  # resets the frame to the first page
        frame = get_frame()
        follow_link(frame, "Your results")
        follow_link(frame, "submission")
        submit_listing(frame, "Framed")
        follow_link(frame, "Withdraw this entry")
        click_button(frame, "Withdraw my entry")
        expect(frame.get_by_role("status")).to_contain_text("Framed is no longer")

        follow_link(frame, "How to submit")
        download_file(page, "benchmark_meta.json", frame)
        arrays_path = download_file(page, "benchmark.npz", frame)
        assert wormbench.load(arrays_path).identity == small_benchmark.identity
        snippet = frame.locator("#client").inner_text()
        assert f'Client("{public_url}")' in snippet
        assert repr(expected.score.mean) in run_python(snippet)
        operator_url = frame.get_by_role("link", name="The operator").get_attribute("href")
        assert operator_url.endswith("/spaces/lab/toy/discussions")
        follow_link(frame, "The manual")
        expect(frame.locator("article a").first).to_have_attribute("href", "docs/tutorial.md")


def test_the_rate_limit_uses_the_address_that_the_proxy_saw(public_url):
    def list_example(source_address, number):
        response = requests.post(f"{public_url}upload", files={"example": (None, "on")})
        fields = {"name": f"entry {number}", "description": "x", "pretrained": "no"}
        connection = http.client.HTTPConnection(
            urlsplit(public_url).netloc, source_address=(source_address, 0)
        )
        path = response.json()["url"].replace("./", "/list")
        connection.request(
            "POST", path, urlencode(fields), {"X-Forwarded-For": f"192.0.2.{number}"}
        )
        with connection.getresponse() as listing:
            listing.read()
            return listing.status

    assert [list_example("127.0.0.2", number) for number in range(11)] == [303] * 10 + [429]
    assert list_example("127.0.0.3", 11) == 303


def test_a_restart_keeps_entries_and_withdrawal_links_and_sign_in_works(
    page, small_benchmark, small_dataset_path
):
    expected = wormbench.score(
        save_arrays("mine.npz", make_scaled_predictions(small_benchmark)), small_benchmark
    )
    port = find_free_port()
    with start_space(small_dataset_path, "board", port) as (url, process):
        page.goto(url)
        score_file(page, "mine.npz")
        result_url = page.url
        submit_listing(page, "Before")
        withdrawal_url = page.get_by_role("link", name="Withdraw").evaluate("link => link.href")
        process.terminate()
        process.wait()
        page.get_by_role("link", name="Download the result").click()
        expect(page.get_by_role("alert")).to_contain_text("could not be reached")

    with serve_http(create_openid_handler("ada")) as provider_url:
        environment = os.environ | {
            "SYSTEM": "spaces",
            "SPACE_ID": "lab/wormbench",
            "OPENID_PROVIDER_URL": provider_url,
            "OAUTH_CLIENT_ID": "id",
            "OAUTH_CLIENT_SECRET": "x",
            "OAUTH_SCOPES": "openid",
        }
        with start_space(small_dataset_path, "board", port, env=environment):
            page.get_by_role("link", name="Download the report").click()
            expect(page.get_by_role("alert")).to_contain_text("This result has expired")
            assert not page.locator("#headline").count()
            page.goto(result_url)
            expect(page.get_by_role("alert")).to_contain_text("This result has expired")
            score_file(page, "mine.npz")
            fields = {"name": "Anonymous", "description": "x", "pretrained": "no"}
            assert requests.post(page.url.replace("/?", "/list?"), fields).status_code == 403
            page.get_by_role("link", name="Sign in with Hugging Face").click()
            submit_listing(page, "After")
            store = Leaderboard(Path("board"))
            entries = {entry.name: (entry.user, entry.result) for entry in store.read_entries()}
            assert entries == {"Before": (None, expected), "After": ("ada", expected)}
            page.goto(withdrawal_url)
            click_button(page, "Withdraw my entry")
            assert [entry.name for entry in store.read_entries()] == ["After"]
