"""Each task's pages. A page's URL holds its whole state."""

from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import HTMLResponse

from wormbench.leaderboard.store import Entry
from wormbench.report import tables
from wormbench.report.tables import label_results
from wormbench_space import forms
from wormbench_space.responses import StateDependency, render_page
from wormbench_space.state import AppState
from wormbench_space.upload_store import ScoredUpload
from wormbench_space.view_models.board import BoardQuery, build_board_view
from wormbench_space.view_models.comparison import build_pair_view
from wormbench_space.view_models.result import build_result_view

HOME_PAGE_ROWS = 6

router = APIRouter()


@router.get("/")
def show_score_page(
    state: StateDependency, request: Request, task: str = "", result: str = ""
) -> HTMLResponse:
    if result:
        return render_result_page(state, request, state.uploads.get_scored(result))
    context = state.get_context(task)
    board = build_board_view(context, BoardQuery(), HOME_PAGE_ROWS)
    return render_page(request, "home.html", context, board=board)


def render_result_page(
    state: AppState,
    request: Request,
    upload: ScoredUpload,
    listing_fields: Mapping[str, str] | None = None,
    listing_error: HTTPException | None = None,
) -> HTMLResponse:
    result = upload.result
    context = state.get_context(result.task)
    return render_page(
        request,
        "result.html",
        context,
        listing_error.status_code if listing_error else 200,
        upload=upload,
        partial=upload.allow_partial,
        view=build_result_view(context, upload),
        summary=tables.build_summary(result),
        tables=tables.build_detail_tables(result),
        breakdowns=[tables.build_breakdown_table(result, by) for by in context.metadata.breakdowns],
        explorer=context.build_explorer_view(upload, request.query_params),
        user=forms.get_signed_in_user(request),
        listing_fields=listing_fields or {},
        listing_error=listing_error.detail if listing_error else "",
    )


@router.get("/explorer")
def show_explorer_fragment(
    state: StateDependency, request: Request, result: str = ""
) -> HTMLResponse:
    """Render only the explorer, which is much cheaper than the whole result page."""
    upload = state.uploads.get_scored(result)
    context = state.get_context(upload.result.task)
    explorer = context.build_explorer_view(upload, request.query_params)
    return render_page(request, "explorer.html", context, upload=upload, explorer=explorer)


@router.get("/results")
def show_recent_results(
    state: StateDependency, request: Request, task: str = "", first: str = "", second: str = ""
) -> HTMLResponse:
    context = state.get_context(task)
    uploads = state.list_recent_uploads(forms.get_visitor_id(request), context.name)[::-1]
    entries = {
        upload.token: Entry(name=upload.result.label, description="", result=upload.result)
        for upload in uploads
    }
    labels = dict(zip(entries, label_results([upload.result for upload in uploads]), strict=True))
    pair = build_pair_view(context, entries, labels, (first, second))
    return render_page(
        request, "results.html", context, labels=labels, pair=pair, first=first, second=second
    )


@router.get("/board")
def show_board_page(
    state: StateDependency,
    request: Request,
    query: Annotated[BoardQuery, Depends()],
    task: str = "",
) -> HTMLResponse:
    context = state.get_context(task)
    snapshot = context.get_board()
    entries = {entry.name: entry for entry in snapshot.entries}
    return render_page(
        request,
        "board.html",
        context,
        board=build_board_view(context, query),
        labels=snapshot.labels,
        pair=build_pair_view(context, entries, snapshot.labels, (query.first, query.second)),
    )


@router.get("/guide")
def show_guide_page(state: StateDependency, request: Request, task: str = "") -> HTMLResponse:
    return render_page(request, "guide.html", state.get_context(task), base_url=request.base_url)
