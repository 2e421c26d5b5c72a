"""Create the app and serve it."""

import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
from fastapi.exceptions import RequestValidationError
from gradio.oauth import attach_oauth
from starlette.exceptions import HTTPException

from wormbench.errors import WormbenchError
from wormbench.leaderboard.store import Leaderboard
from wormbench_space import limits, responses
from wormbench_space.routes import api, downloads, listings, manual, pages, uploads
from wormbench_space.state import AppState, TaskContext
from wormbench_space.upload_store import UploadStore

EVICTION_INTERVAL_SECONDS = 60


def create_app(state: AppState) -> gr.Server:
    app = gr.Server(title="wormbench", openapi_url=None, docs_url=None, redoc_url=None)
    app.state.wormbench = state
    for module in (pages, uploads, listings, downloads, manual, api):
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, responses.handle_http_error)
    app.add_exception_handler(RequestValidationError, responses.handle_validation_error)
    for context in state.contexts.values():
        api.add_endpoint(app, state, context)
    if state.requires_login:
        attach_oauth(app)
    return app


def serve(
    benchmarks: Mapping[str, Any],
    store: Path,
    host: str | None = None,
    port: int | None = None,
    is_listing_enabled: bool = True,
    operator: str | None = None,
    repository: str | None = None,
) -> None:
    """Serve until interrupted. `host` and `port` default to Gradio's variables, or loopback."""
    for name, url in {"operator": operator, "repository": repository}.items():
        if url and not re.fullmatch(r"(https?://|mailto:)\S+", url):
            raise WormbenchError(f"`{name}` must start with https:// or mailto:; got {url!r}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # runs the cleanup of the directory
    with TemporaryDirectory(prefix="wormbench-space-") as directory_name:
        temp_directory = Path(directory_name).resolve()
        upload_directory = temp_directory / "uploads"
        os.environ["GRADIO_TEMP_DIR"] = str(upload_directory)  # Gradio accepts only paths in it
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        leaderboard = Leaderboard(store)
        contexts = {
            name: TaskContext(name, benchmark, leaderboard, temp_directory / "downloads" / name)
            for name, benchmark in benchmarks.items()
        }
        state = AppState(
            contexts=contexts,
            leaderboard=leaderboard,
            uploads=UploadStore(upload_directory),
            temp_directory=temp_directory,
            is_listing_enabled=is_listing_enabled,
            requires_login="OAUTH_CLIENT_ID" in os.environ,  # set by the Hub for hf_oauth
            operator_url=operator,
            repository_url=repository,
        )
        url = _launch_app(state, host, port)
        names = ", ".join(f"{name} on {item.identity.name}" for name, item in contexts.items())
        print(f"Serving {names} at {url} with the leaderboard in {store}", flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(EVICTION_INTERVAL_SECONDS)
                state.uploads.evict()


def _launch_app(state: AppState, host: str | None, port: int | None) -> str:
    try:
        _, url, _ = create_app(state).launch(
            server_name=host,
            server_port=port,
            share=False,
            quiet=True,
            prevent_thread_lock=True,
            # With more call slots than ScoringQueue has, excess calls are rejected, not queued.
            max_threads=2 * limits.MAX_QUEUED_UPLOADS,
            max_file_size=state.max_upload_bytes,
            state_session_capacity=500,
            ssr_mode=False,
            run_history=False,
            enable_monitoring=False,
        )
    except OSError:
        raise WormbenchError(f"Cannot listen on {host}:{port}. Choose another --port.") from None
    return url
