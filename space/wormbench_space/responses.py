"""The template environment, page responses and error responses."""

from dataclasses import asdict
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import Depends, Request
from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from wormbench.leaderboard import store
from wormbench.leaderboard.tables import describe_pretraining, list_caveats, list_notes
from wormbench.report import html, tables
from wormbench_space import forms, limits
from wormbench_space.state import AppState, TaskContext

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:",
    "Referrer-Policy": "same-origin",  # a result's URL is its access token
    "X-Content-Type-Options": "nosniff",
}


def build_url(path: str = "", **query: Any) -> str:
    """Return a relative URL, which is valid behind any proxy. Omit empty parameters."""
    parameters = {name: value for name, value in query.items() if value}
    return f"./{path}?{urlencode(parameters)}".rstrip("?")


TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader("wormbench_space"), html.TEMPLATES.loader]),  # type: ignore[list-item]
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
TEMPLATES.globals |= {
    "build_url": build_url,
    "limits": limits,
    "RELATIONS": tables.RELATIONS,
    "format_sample_size_notes": tables.format_sample_size_notes,
    "STATUSES": store.LISTABLE_STATUSES,
    "MAX_NAME_LENGTH": store.MAX_NAME_LENGTH,
    "MAX_DESCRIPTION_LENGTH": store.MAX_DESCRIPTION_LENGTH,
    "MAX_FIELD_LENGTH": store.MAX_FIELD_LENGTH,
}
TEMPLATES.filters |= {
    "asdict": asdict,
    "format_benchmark": tables.format_benchmark_label,
    "format_interval": tables.format_interval,
    "format_score": tables.format_score,
    "format_pretraining": describe_pretraining,
    "format_verdict": tables.format_short_verdict,
    "get_caveats": list_caveats,
    "get_notes": list_notes,
}


def get_state(request: Request) -> AppState:
    return request.app.state.wormbench


StateDependency = Annotated[AppState, Depends(get_state)]


def accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def render_page(
    request: Request,
    template: str,
    context: TaskContext | None,
    status_code: int = 200,
    **variables: Any,
) -> HTMLResponse:
    state = get_state(request)
    visitor_id = forms.get_visitor_id(request)
    recent_uploads = state.list_recent_uploads(visitor_id, context.name) if context else []
    text = TEMPLATES.get_template(template).render(
        state=state,
        context=context,
        recent_uploads=recent_uploads,
        root="../" * (request.scope["path"].count("/") - 1),
        **variables,
    )
    return HTMLResponse(text, status_code, HEADERS)


def handle_http_error(request: Request, error: Any) -> Response:
    """Return a page to a browser, and JSON to a script or a program."""
    if not accepts_html(request):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    state = get_state(request)
    context = state.contexts.get(request.query_params.get("task", "")) or state.get_context("")
    if "route" not in request.scope or error.status_code == 405:
        message = "There is no page at this address."
    else:
        message = error.detail
    if error.status_code in (404, 405, 422):
        return render_page(request, "error.html", context, error.status_code, error=message)
    allow_partial = getattr(request.state, "allow_partial", False)
    return render_page(
        request, "score.html", context, error.status_code, error=message, partial=allow_partial
    )


async def handle_validation_error(request: Request, error: Any) -> Response:
    if not accepts_html(request):
        return await request_validation_exception_handler(request, error)
    names = ", ".join(str(detail["loc"][-1]) for detail in error.errors())
    return handle_http_error(request, HTTPException(422, f"This address has an invalid {names}."))
