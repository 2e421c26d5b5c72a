"""The scoring API, for gradio_client and other programs."""

import html
from collections.abc import Callable
from typing import Any

import gradio as gr
from fastapi import APIRouter, HTTPException, Request
from starlette.datastructures import UploadFile

from wormbench.errors import WormbenchError
from wormbench_space import forms
from wormbench_space.responses import StateDependency
from wormbench_space.state import AppState, TaskContext
from wormbench_space.upload_store import Upload

router = APIRouter()


@router.post("/gradio_api/upload")
async def receive_file(state: StateDependency, request: Request) -> list[str]:
    """Replace Gradio's upload route, which gives identical files one path and never deletes it."""
    async with (
        state.queue.reserve_slot(),
        forms.parse_upload_form(request, state.max_upload_bytes) as form,
    ):
        file = form.get("files")
        if not isinstance(file, UploadFile):
            raise HTTPException(400, "Send one file, in the form field `files`.")
        with state.uploads.allocate_path(file.filename or "") as path:
            await forms.save_file(file, path)
            state.uploads.add(Upload(path, path.stat().st_size))
    return [str(path)]


def add_endpoint(app: gr.Server, state: AppState, context: TaskContext) -> None:
    """Register the task's endpoint, which scores an upload and then deletes it."""

    async def score_folds(file: gr.FileData, partial: bool = False) -> dict:
        try:
            return await _score_file(state, context, file, partial is True)
        except HTTPException as error:
            message = error.detail
        except WormbenchError as error:
            message = str(error)
        # Gradio's clients may render the message as HTML.
        raise gr.Error(html.escape(message, quote=False), print_exception=False)

    async def score_all(file: gr.FileData) -> dict:
        return await score_folds(file)

    handler: Callable[..., Any] = score_folds if context.metadata.has_folds else score_all
    app.api(
        handler,
        name=context.endpoint_name,
        description=f"Score {context.metadata.submission}, and return its result record.",
        concurrency_limit=None,  # ScoringQueue enforces the limits
    )


async def _score_file(state: AppState, context: TaskContext, file: Any, partial: bool) -> dict:
    path = file.get("path") if isinstance(file, dict) else None
    with state.uploads.consume(str(path)) as upload:
        forms.require_file_size(upload.size_bytes, context.guide.max_bytes)
        async with state.queue.reserve_slot():
            result = await state.queue.run(context.score_file, upload.path, partial)
    return result.to_dict()
