"""Static assets, and downloads that are generated on request."""

import threading
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, PlainTextResponse, Response

from wormbench.io.wheel_builder import write_wheel
from wormbench.leaderboard.rows import LeaderboardRow
from wormbench.leaderboard.tables import format_leaderboard_csv
from wormbench.report.html import render_report
from wormbench.runner.worker.model_loader import list_registered_models
from wormbench_space.responses import HEADERS, TEMPLATES, StateDependency, build_url
from wormbench_space.state import TaskContext
from wormbench_space.view_models.result import build_result_view

STATIC_FILES = {
    **{path.name: path for path in (Path(__file__).parents[1] / "static").iterdir()},
    "plotly.js": Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))),
}
MATPLOTLIB_LOCK = threading.Lock()  # matplotlib is not thread-safe
WHEEL_LOCK = threading.Lock()

router = APIRouter()
_write_wheel_once = cache(write_wheel)


@router.get("/page/{name}")
def get_static_file(name: str) -> Response:
    if name not in STATIC_FILES:
        raise HTTPException(404, "There is no such file.")
    return FileResponse(STATIC_FILES[name], headers={"Cache-Control": "max-age=600"})


@router.get("/file")
def download_guide_file(state: StateDependency, task: str = "", name: str = "") -> Response:
    guide = state.get_context(task).guide
    for path in filter(None, [*guide.files, guide.example]):
        if path.name == name:
            return FileResponse(path, filename=name)
    raise HTTPException(404, "There is no such file.")


@router.get("/result.json")
def download_result(state: StateDependency, result: str = "") -> Response:
    return _create_attachment("result.json", state.uploads.get_scored(result).result.to_json())


@router.get("/report.html")
def download_report(state: StateDependency, result: str = "") -> Response:
    upload = state.uploads.get_scored(result)
    context = state.get_context(upload.result.task)
    models = build_result_view(context, upload).models
    comparisons = {model.label: model.comparison for model in models}
    with MATPLOTLIB_LOCK:
        text = render_report(upload.result, upload.path, context.benchmark, comparisons)
    return _create_attachment("report.html", text)


@router.get("/leaderboard.csv")
def download_board(state: StateDependency, task: str = "", together: bool = False) -> Response:
    text = format_leaderboard_csv(
        state.get_context(task).get_board().ranking.get_standings(together)
    )
    return _create_attachment("leaderboard.csv", "\ufeff" + text)


@router.get("/package")
def download_wheel(state: StateDependency) -> Response:
    with WHEEL_LOCK:
        wheel_path = _write_wheel_once(state.temp_directory / "wheel")
    return FileResponse(wheel_path, filename=wheel_path.name)


@router.get("/source")
def show_baseline_source(state: StateDependency, task: str = "", model: str = "") -> Response:
    path = _find_baseline_sources(state.get_context(task).name).get(model)
    if path is None:
        raise HTTPException(404, "There is no such baseline.")
    return PlainTextResponse(path.read_text("utf-8"), headers=HEADERS)


def get_code_url(context: TaskContext, row: LeaderboardRow) -> str | None:
    """Return the entrant's link, the publication's link or the URL of the baseline's source."""
    entry = row.standing.entry
    if entry.listed:
        return entry.code
    if url := context.reference_labels.code.get(row.label.model):
        return url
    if entry.result.model in _find_baseline_sources(context.name):
        return build_url("source", task=context.name, model=entry.result.model)
    return None


TEMPLATES.globals["get_code_url"] = get_code_url


@cache
def _find_baseline_sources(task_name: str) -> dict[str, Path]:
    """Locate each baseline's module without importing it, since that may require torch."""
    root = Path(str(find_spec("wormbench_baselines").origin)).parents[1]  # type: ignore[union-attr]
    return {
        entry_point.name: root.joinpath(*entry_point.module.split(".")).with_suffix(".py")
        for entry_point in list_registered_models(task_name)
        if entry_point.module.startswith("wormbench_baselines.")
    }


def _create_attachment(file_name: str, text: str) -> Response:
    disposition = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(text, headers=HEADERS | disposition, media_type="application/octet-stream")
