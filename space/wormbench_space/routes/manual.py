"""The manual of the running release, with the same paths and order as its MkDocs site."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import yaml
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse, Response
from markdown_it import MarkdownIt
from markdown_it.token import Token

from wormbench.io.files import get_resource_path
from wormbench_space.responses import HEADERS, render_page

router = APIRouter()
MARKDOWN = MarkdownIt("js-default")  # enables tables, and escapes raw HTML
API_DIRECTIVE = re.compile(r"^::: (\S+)\n(?: {4}.*\n)*", re.MULTILINE)
FILES = {
    path.relative_to(get_resource_path("")).as_posix(): path
    for directory in ("docs", "metric")
    for path in get_resource_path(directory).rglob("*")
    if path.suffix in (".md", ".svg", ".png", ".json")
}


@router.get("/manual/{name:path}")
def show_manual_page(request: Request, name: str) -> Response:
    if name and name not in FILES:
        raise HTTPException(404, "The manual has no such page.")
    if name and not name.endswith(".md"):
        return FileResponse(FILES[name], headers=HEADERS)
    markdown = _read_page(name) if name else _build_index()
    tokens = MARKDOWN.parse(API_DIRECTIVE.sub(_format_docstring, markdown))
    for opening, inline in pairwise(tokens):
        if opening.type == "heading_open":
            opening.attrs["id"] = re.sub(r"[^\w -]", "", inline.content).lower().replace(" ", "-")
        if inline.children:
            inline.children = list(_replace_repository_links(inline.children, name))
    body = MARKDOWN.renderer.render(tokens, MARKDOWN.options, {})
    return render_page(request, "manual.html", None, title=_find_title(markdown), body=body)


def _read_page(name: str) -> str:
    """Return the page's Markdown without its YAML front matter."""
    return re.sub(r"\A---\n.*?\n---\n", "", FILES[name].read_text("utf-8"), flags=re.DOTALL)


def _find_title(markdown: str) -> str:
    match = re.search(r"^# (.*)", markdown, re.MULTILINE)
    return match[1] if match else "The manual"


def _build_index() -> str:
    navigation = yaml.safe_load(get_resource_path("mkdocs.yml").read_bytes())["nav"]
    return "\n".join(["# The manual", *_format_navigation(navigation)])


def _format_navigation(item: Any) -> Iterator[str]:
    """Yield Markdown lines for a `nav` item, which is a page, a list or a titled section."""
    if isinstance(item, list):
        for child in item:
            yield from _format_navigation(child)
    elif isinstance(item, dict):
        for title, children in item.items():
            yield f"## {title}"
            yield from _format_navigation(children)
    elif item in FILES:
        yield f"- [{_find_title(_read_page(item))}]({item})"


def _format_docstring(directive: re.Match[str]) -> str:
    """Expand a mkdocstrings directive to the docstrings of its object and public methods."""
    target = pkgutil.resolve_name(directive[1])
    members = vars(target) if inspect.isclass(target) else {}
    docstrings = {directive[1]: inspect.getdoc(target)} | {
        f"{target.__name__}.{name}": inspect.getdoc(member)
        for name, member in members.items()
        if inspect.isfunction(member) and member.__doc__ and not name.startswith("_")
    }
    return "".join(f"### `{name}`\n\n{text or ''}\n\n" for name, text in docstrings.items())


def _replace_repository_links(tokens: list[Token], page_name: str) -> Iterator[Token]:
    """Replace each link to a file that is not served with its text and its repository path."""
    repository_path = None
    for token in tokens:
        if token.type == "link_open":
            url = urlsplit(urljoin(f"/{page_name}", str(token.attrs["href"])))
            path = unquote(url.path).lstrip("/")
            repository_path = None if url.scheme or path in FILES else path
            if repository_path is None:
                yield token
        elif token.type == "link_close" and repository_path is not None:
            yield Token("text", "", 0, content=f" ({repository_path} in the repository)")
        else:
            yield token
