"""The components that a task may add to the Space. All text is plain, and the Space escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float | str | None]  # None leaves a gap in a line
    line: bool = False  # False draws points
    muted: bool = False  # drawn in grey, as a reference for the other series
    labels: Sequence[str] = ()  # the tooltip of each point


@dataclass(frozen=True)
class Chart:
    caption: str
    x: str
    y: str
    series: Sequence[Series]
    log_x: bool = False
    x_range: tuple[float, float] | None = None  # the initial view, which a slider moves
    marks: Mapping[str, float] = field(default_factory=dict)  # named vertical lines


@dataclass(frozen=True, kw_only=True)
class SubmissionGuide:
    """The downloads, example and rules of a task's page, from `TaskReport.build_guide`."""

    heading: str = ""  # by default the task's title
    summary: str = ""  # by default its question
    files: Mapping[Path, str]  # each download, with its description
    example: Path | None = None  # a valid submission
    code: str = ""  # Python that makes a submission from the downloads
    command: str = ""  # a shell command that scores that submission with the downloads
    terms: Mapping[str, str] = field(default_factory=dict)  # definitions of the rules' terms
    rules: Sequence[str] = ()
    facts: Mapping[str, str] = field(default_factory=dict)  # properties of the data, by label
    max_bytes: int = 256 << 20  # of an upload


@dataclass(frozen=True)
class Finding:
    """The conclusion on the official data, from `TaskReport.get_finding`."""

    sentences: Sequence[str]
    chart: Chart | None = None
    related: Sequence[str] = ()  # the answers of other tasks


@dataclass(frozen=True)
class ExplorerView:
    """The controls and chart of a result, from `TaskReport.build_explorer_view`."""

    choices: Mapping[str, Sequence[str]]  # each control's label and options
    chosen: Mapping[str, str]  # each control's value: the visitor's selection, if it is valid
    chart: Chart | None
    note: str = ""  # shown above the chart, or instead of it


@dataclass(frozen=True, kw_only=True)
class ReferenceLabels:
    """Display names and links of references, from `TaskReport.get_reference_labels`."""

    titles: Mapping[str, str] = field(default_factory=dict)  # readable names of its models
    # The (model, graph) of each published reference, by name, since its record has neither.
    published: Mapping[str, tuple[str, str | None]] = field(default_factory=dict)
    code: Mapping[str, str] = field(default_factory=dict)  # links, for published models
    landmark: str | None = None  # the reference that every result is first compared with
