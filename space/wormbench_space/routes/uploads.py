"""Score a file that the upload form sends."""

from pathlib import Path

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.datastructures import UploadFile

from wormbench.errors import WormbenchError
from wormbench_space import forms
from wormbench_space.responses import StateDependency, accepts_html, build_url
from wormbench_space.state import AppState, TaskContext
from wormbench_space.upload_store import ScoredUpload, create_token

PARTIAL_CHECKBOX = 'the option "The file holds only some folds"'

router = APIRouter(dependencies=[Depends(forms.require_same_origin)])


@router.post("/upload")
async def score_upload(state: StateDependency, request: Request, task: str = "") -> Response:
    """Score the form's `file`, or the task's example if the form has the field `example`."""
    context = state.get_context(task)
    visitor_id = forms.get_visitor_id(request) or create_token()
    async with (
        state.queue.reserve_slot(),
        forms.parse_upload_form(request, context.guide.max_bytes) as form,
    ):
        allow_partial = request.state.allow_partial = "partial" in form
        example = context.guide.example if "example" in form else None
        file = form.get("file")
        if example:
            with state.uploads.allocate_path(example.name) as path:
                path.hardlink_to(example)
                upload = await _score_and_store(state, context, path, visitor_id, allow_partial)
        elif isinstance(file, UploadFile) and file.filename:
            with state.uploads.allocate_path(file.filename) as path:
                await forms.save_file(file, path)
                upload = await _score_and_store(state, context, path, visitor_id, allow_partial)
        else:
            raise HTTPException(400, "Choose a file to score.")
    url = build_url(task=context.name, result=upload.token)
    response = RedirectResponse(url, 303) if accepts_html(request) else JSONResponse({"url": url})
    forms.set_visitor_id(response, visitor_id)
    return response


async def _score_and_store(
    state: AppState, context: TaskContext, path: Path, visitor_id: str, allow_partial: bool
) -> ScoredUpload:
    try:
        result = await state.queue.run(context.score_file, path, allow_partial)
    except WormbenchError as error:
        message = error.render(_format_control).replace(f"{path.parent}/", "")
        raise HTTPException(400, message) from None
    upload = ScoredUpload(
        path, path.stat().st_size, result=result, visitor_id=visitor_id, allow_partial=allow_partial
    )
    state.uploads.add(upload)
    return upload


def _format_control(name: str, value: object) -> str | None:
    """Return the upload form's control for a parameter, if it has one."""
    return PARTIAL_CHECKBOX if name == "partial" else None
