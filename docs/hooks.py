"""Let MkDocs build the pages as GitHub shows them, with links that leave the docs directory."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
LINK_PATTERN = re.compile(r"\[([^]]*)\]\((?!https?:)([^)#]+)[^)]*\)")
# The tests read these markers after a code block's language.
TEST_MARKER_PATTERN = re.compile(r"^(```\w+)( (file|needs)=\S+)+$", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Register every page, and every linked file, under its path in the repository."""
    pages = {ROOT / "README.md", *ROOT.glob("docs/**/*.md")}
    linked_paths = {
        (page.parent / target).resolve()
        for page in pages
        for _, target in LINK_PATTERN.findall(page.read_text("utf-8"))
    }
    repository_files = [
        File.generated(
            config,
            path.relative_to(ROOT).as_posix(),
            abs_src_path=str(path),
            inclusion=InclusionLevel.INCLUDED,
        )
        for path in sorted(pages | linked_paths)
        if path.is_file()
    ]
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*theme_files, *repository_files])


def on_page_markdown(markdown: str, page: Page, **context: object) -> str:
    """Remove the test markers, and unlink directories, which have no page in the site."""
    page_directory = (ROOT / page.file.src_uri).parent
    markdown = LINK_PATTERN.sub(
        lambda link: link[1] if (page_directory / link[2]).is_dir() else link[0], markdown
    )
    return TEST_MARKER_PATTERN.sub(r"\1", markdown)
