"""List a result on the leaderboard, and withdraw an entry."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import RedirectResponse, Response

from wormbench.errors import WormbenchError
from wormbench.leaderboard.store import Entry, denies_pretraining
from wormbench_space import forms
from wormbench_space.responses import StateDependency, build_url, render_page
from wormbench_space.routes.pages import render_result_page
from wormbench_space.state import AppState
from wormbench_space.upload_store import ScoredUpload

router = APIRouter()
SAME_ORIGIN = [Depends(forms.require_same_origin)]
FormDependency = Annotated[dict[str, str], Depends(forms.parse_text_form)]


@router.post("/list", dependencies=SAME_ORIGIN)
def list_result(
    state: StateDependency, request: Request, fields: FormDependency, result: str = ""
) -> Response:
    """List the result once, however often it is sent. A rejected form keeps its values."""
    upload = state.uploads.get_scored(result)
    try:
        _add_entry(state, request, upload, fields)
    except HTTPException as error:
        return render_result_page(state, request, upload, fields, error)
    return RedirectResponse(build_url(task=upload.result.task, result=result) + "#listing", 303)


@router.get("/withdraw")
def show_withdrawal_page(state: StateDependency, request: Request, key: str = "") -> Response:
    entry = _get_entry(state, key)
    context = state.contexts.get(entry.result.task)
    return render_page(request, "withdraw.html", context, entry=entry, key=key, is_withdrawn=False)


@router.post("/withdraw", dependencies=SAME_ORIGIN)
def withdraw_entry(state: StateDependency, request: Request, key: str = "") -> Response:
    entry = _get_entry(state, key)
    with _convert_store_errors():
        state.leaderboard.remove(entry.name, lambda candidate: candidate.has_withdrawal_key(key))
    context = state.contexts.get(entry.result.task)
    return render_page(request, "withdraw.html", context, entry=entry, is_withdrawn=True)


def _add_entry(
    state: AppState, request: Request, upload: ScoredUpload, fields: Mapping[str, str]
) -> None:
    user = forms.get_signed_in_user(request)
    if not state.is_listing_enabled:
        raise HTTPException(403, "Listing is off.")
    if state.requires_login and not user:
        raise HTTPException(403, "Sign in with Hugging Face to list a result.")
    client_id = user or (request.client.host if request.client else "")
    with upload.listing_lock:
        if state.find_entry(upload.withdrawal_key):
            return
        with state.rate_limiter.acquire(client_id), _convert_store_errors():
            state.leaderboard.add(
                upload.result,
                fields.get("name", ""),
                fields.get("description", ""),
                user=user,
                withdrawal_key=upload.withdrawal_key,
                code=fields.get("code"),
                pretraining=_parse_pretraining(fields),
            )


def _parse_pretraining(fields: Mapping[str, str]) -> str:
    details = fields.get("pretraining", "").strip()
    has_details = bool(details) and not denies_pretraining(details)
    match fields.get("pretrained"), has_details:
        case "no", False:
            return "none"
        case "yes", True:
            return details
        case "yes", False:
            raise HTTPException(400, "Say what the model was pretrained on, or answer No.")
        case "no", True:
            raise HTTPException(400, "You named pretraining data. Answer Yes, or clear that field.")
    raise HTTPException(400, "Answer whether the model was pretrained: Yes or No.")


def _get_entry(state: AppState, withdrawal_key: str) -> Entry:
    if entry := state.find_entry(withdrawal_key):
        return entry
    raise HTTPException(404, "No entry has this withdrawal link. It may be withdrawn already.")


@contextmanager
def _convert_store_errors() -> Iterator[None]:
    try:
        yield
    except WormbenchError as error:
        raise HTTPException(400, str(error)) from None
    except OSError as error:
        logging.getLogger(__name__).error("Cannot write to the leaderboard: %s", error)
        raise HTTPException(
            503,
            "Nothing was changed, because the server cannot write to its leaderboard. Tell the "
            "operator.",
        ) from None
