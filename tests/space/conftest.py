"""One browser and two servers, which the tests of this package share."""

import itertools
import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from helpers.space_server import find_free_port, start_server, start_space
from helpers.support import COMMAND, ROOT, read_snippets, require_or_skip
from playwright.sync_api import expect, sync_playwright

from wormbench.leaderboard.store import Leaderboard

from .actions import LAPTOP

LOCAL_URL_PREFIXES = ("http://127.0.0.1:", "http://localhost:", "file:", "blob:")
TIMEOUT_MILLISECONDS = 120_000
CLIENT_NUMBERS = itertools.count(1)
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require_or_skip(chromium, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def open_page(browser, **options):
    """Yield a new visitor's page. Fail on an external request, a script error or injected HTML."""
    headers = {"X-Forwarded-For": f"192.0.2.{next(CLIENT_NUMBERS)}"}
    errors = []
    with browser.new_context(viewport=LAPTOP, extra_http_headers=headers, **options) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.route(
            lambda url: not url.startswith(LOCAL_URL_PREFIXES),
            lambda route: (errors.append(route.request.url), route.abort()),
        )
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []
        assert page.title() != "run" and not page.locator("img[src=x]").count()


@pytest.fixture
def page(browser):
    with open_page(browser) as page:
        yield page


@pytest.fixture
def scriptless_page(browser):
    with open_page(browser, java_script_enabled=False) as page:
        yield page


@pytest.fixture(scope="package")
def server(small_dataset_path, release_path, tmp_path_factory):
    """Start the manual's command on simulated data, with rollouts and a third-party task."""
    directory = tmp_path_factory.mktemp("space")
    plugin = directory / "smoothness-1.0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: smoothness\nVersion: 1.0\n")
    entry_point = "smoothness = wormbench_smoothness:SmoothnessTask"
    (plugin / "entry_points.txt").write_text(f"[wormbench.tasks]\n{entry_point}\n")
    python_path = [directory, ROOT / "examples/smoothness", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "TMPDIR": str(directory),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, python_path))),
        "WORMBENCH_DATA": str(small_dataset_path),
        "WORMBENCH_ROLLOUT_DATA": str(release_path),
        "WORMBENCH_OPERATOR": "mailto:operator@example.org",
    }
    snippet = read_snippets("docs/hosting.md", "server")[0][2].replace(
        "7860", str(find_free_port())
    )
    command = [COMMAND, *snippet.split()[1:]]
    with start_server(command, env=environment, cwd=directory) as (url, process):
        yield SimpleNamespace(url=url, directory=directory, process=process)


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def store(server):
    yield Leaderboard(server.directory / "leaderboard")
    shutil.rmtree(server.directory / "leaderboard", ignore_errors=True)


@pytest.fixture(scope="package")
def official_server(official_dataset_path, tmp_path_factory):
    store_directory = tmp_path_factory.mktemp("space") / "leaderboard"
    with start_space(official_dataset_path, store_directory) as (url, _):
        yield SimpleNamespace(url=url, store_directory=store_directory)


@pytest.fixture
def official_url(official_server):
    yield official_server.url
    shutil.rmtree(official_server.store_directory, ignore_errors=True)
