"""The result record, and the named reference results: published scores and baseline records."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from wormbench import __version__
from wormbench.core.seeds import MAX_SEEDS, average_json, widen_interval
from wormbench.core.stats import RESOLUTION, Comparison, Score, bootstrap_mean
from wormbench.core.task_registry import find_task, get_main_task_name, list_tasks
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import PathLike, get_resource_path, read_document
from wormbench.io.outputs import RESULT

FORMAT = 1
SEED_PARAMETER = re.compile(r"(^|_)(seed|random_state|rng|prng)(_|$)", re.IGNORECASE)

Status = Literal["published", "self-reported", "suspect", "checked", "verified", "validation"]
# Statistics by grouping (such as "neuron"), then by group, then by name.
Breakdown = dict[str, dict[str, dict[str, Any]]]


@dataclass(frozen=True)
class BenchmarkId:
    """The benchmark that a result was scored on."""

    name: str
    official: bool
    digest: str
    simulated: bool = False


@dataclass(frozen=True)
class GraphId:
    """The graph that a model received."""

    name: str
    description: str
    digest: str


@dataclass(frozen=True)
class Provenance:
    """The code, inputs and environment that produced a result."""

    version: str = __version__
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    deterministic: bool = False  # the model declared it, and another seed changed nothing
    device: str | None = None
    seconds: float | None = None  # summed over folds
    graph: GraphId | None = None
    features: str | None = None  # in a task that offers a choice of inputs
    behaviour: list[str] = field(default_factory=list)  # the measures that the model received
    code: str | None = None  # digest of the model's source
    files: dict[str, str] = field(default_factory=dict)  # digests of the user files that it read
    harness: str | None = None  # digest of wormbench's source
    libraries: dict[str, str] = field(default_factory=dict)  # versions of the imported libraries
    image: str | None = None  # digest of the container image
    isolation: str | None = None  # the mechanisms that confined the workers
    environment: dict[str, str] = field(default_factory=dict)  # digests of the variables it uses
    probes: int = 0  # the number of leak probes per fold
    shown: str | None = None  # a description of what the passed probes establish
    unknown_training: bool = False  # its `fit` never read the training data
    pretrained: str | None = None  # the initial weights that the model declares
    latency_ms: float | None = None  # per frame, for a model that has `step`
    run: str | None = None  # the name of the run directory that holds its weights
    citation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The scores of one model on one benchmark. Its fields are the keys of the stored JSON."""

    format: int = FORMAT
    task: str
    model: str
    benchmark: BenchmarkId
    score: Score
    status: Status
    partial: bool = False
    filled: int = 0
    notes: list[str] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    per_unit: dict[str, float]
    weights: dict[str, int] = field(default_factory=dict)  # unit sizes, in a weighted task
    breakdown: Breakdown = field(default_factory=dict, repr=False)
    # One result per seed, if there are several. The fields above are then their means.
    seeds: list["Result"] = field(default_factory=list, repr=False)

    @property
    def label(self) -> str:
        """Return the model's name, followed by its features, graph and behaviour, if any."""
        provenance = self.provenance
        inputs = [provenance.features]
        if provenance.graph:
            inputs.append(provenance.graph.name)
        if provenance.behaviour:
            inputs.append("behaviour")
        suffix = ", ".join(filter(None, inputs))
        return f"{self.model} ({suffix})" if suffix else self.model

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def save(self, path: PathLike) -> None:
        RESULT.write_text(path, self.to_json() + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Result":
        """Read a record. A reference's name, such as `baseline/persistence`, works too."""
        from pydantic import ValidationError

        if not Path(path).exists() and Path(path).suffix.lower() != ".json":
            return load_reference_of_any_task(str(path))
        try:
            result = _get_validator().validate_python(read_document(path, FORMAT, "result record"))
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            raise WormbenchError(
                f"{path} is not a result record: {field_path}: {first_error['msg']}."
            ) from None
        result.check(path)
        return result

    def check(self, path: PathLike) -> None:
        """Raise unless `score` follows from `per_unit`, `weights` and `seeds`.

        `path` is the file that the record was read from, for the error message.
        """
        if not self.per_unit or not all(map(math.isfinite, self.per_unit.values())):
            raise WormbenchError(
                f"{path} has no finite score for some unit: `per_unit` must be non-empty and "
                "finite. Score the model again."
            )
        for unit in self.per_unit:
            if self.weights and not 0 < self.weights.get(unit, 0) < 2**53:
                raise WormbenchError(
                    f"{path}: `weights` must have a size > 0 and < 2**53 for every unit; got "
                    f"{self.weights.get(unit)} for {unit[:60]!r}. Score the model again."
                )
        if find_task(self.task).metadata.is_weighted != bool(self.weights):
            raise WormbenchError(f"{path} is not a record of {self.task}. Score the model again.")
        self._check_seeds(path)
        pairs = zip(
            _flatten_score(self.score), _flatten_score(compute_overall_score(self)), strict=True
        )
        if not all(
            abs(stored - expected) <= RESOLUTION * (1 + abs(expected)) for stored, expected in pairs
        ):
            raise WormbenchError(
                f"The score in {path} does not follow from its per-unit scores, so the file was "
                "edited. Score the model again."
            )

    def _check_seeds(self, path: PathLike) -> None:
        if not self.seeds:
            return
        if len(self.seeds) > MAX_SEEDS or any(run.seeds for run in self.seeds):
            raise WormbenchError(
                f"{path}: `seeds` must have at most {MAX_SEEDS} items, none with nested `seeds`; "
                f"got {len(self.seeds)}."
            )
        for run in self.seeds:
            run.check(path)
        means = average_json([run.per_unit for run in self.seeds])
        if means.keys() != self.per_unit.keys() or any(
            abs(means[unit] - value) > RESOLUTION for unit, value in self.per_unit.items()
        ):
            raise WormbenchError(
                f"The scores in {path} are not the means of its seeds. Run the model again."
            )


@dataclass(frozen=True)
class _Reference:
    """A named reference result that is not loaded yet."""

    name: str
    full_name: str  # includes the dataset variant, so it is unique within a task
    load: Callable[[], Result]
    path: Path | None = None  # a baseline's record. None for a published result

    def has_name(self, name: str) -> bool:
        return name.strip().lower() in (self.name, self.full_name)

    def read_unvalidated(self, digest: str) -> dict[str, Any] | None:
        """Return the result's JSON, or None if its benchmark does not have `digest`.

        This is much faster than `load`, because it validates nothing.
        """
        if self.path is None:
            result = self.load()
            return asdict(result) if result.benchmark.digest == digest else None
        content = self.path.read_bytes()
        if digest.encode() not in content:  # saves parsing the records of other benchmarks
            return None
        document = json.loads(content)
        return document if document["benchmark"]["digest"] == digest else None


def compute_overall_score(result: Result) -> Score:
    """Return the mean over units, with an interval that covers unit and seed variance."""
    score = bootstrap_mean(result.per_unit, weights=result.weights)
    seed_scores = [run.score.mean for run in result.seeds]
    return Score(score.mean, widen_interval(score.mean, score.ci, seed_scores))


@cache
def load_references(task: str) -> dict[str, Result]:
    """Load all references of a task, by full name."""
    return {reference.full_name: reference.load() for reference in _iter_references(task)}


def load_benchmark_references(task: str, digest: str) -> dict[str, Result]:
    """Load the references that were scored on the benchmark with `digest`, by name."""
    results = load_references(task)
    return {
        reference.name: results[reference.full_name]
        for reference in _iter_references(task)
        if results[reference.full_name].benchmark.digest == digest
    }


def load_key_references(task: str, digest: str) -> dict[str, Result]:
    """Load a benchmark's best reference, its best published one, and `metadata.key_references`."""
    scores = {}
    references = {}
    for reference in _iter_references(task):
        document = reference.read_unvalidated(digest)
        if document and not document["partial"] and document["status"] != "suspect":
            scores[reference.name] = document["score"]["mean"]
            references[reference.name] = reference
    ranked_names = sorted(scores, key=lambda name: -scores[name])
    published_names = [name for name in ranked_names if references[name].path is None]
    key_names = {*ranked_names[:1], *published_names[:1], *find_task(task).metadata.key_references}
    return {name: references[name].load() for name in ranked_names if name in key_names}


def iter_reference_documents(task: str, digest: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the full name and unvalidated JSON of each reference on the benchmark with `digest`."""
    for reference in _iter_references(task):
        if document := reference.read_unvalidated(digest):
            yield reference.full_name, document


def load_reference(
    task: str, name: str, get_digest: Callable[[], str | None] = lambda: None
) -> Result:
    """Load a reference by name. If several benchmarks have one, prefer that of `get_digest()`."""
    references = list(_iter_references(task))
    matches = [reference.load() for reference in references if reference.has_name(name)]
    if not matches:
        message = f"{name!r} is neither a file nor a reference."
        if references:
            full_names = [reference.full_name for reference in references]
            message += f" References: {format_name_list(full_names, 200)}."
        raise WormbenchError(message)
    digest = get_digest() if len(matches) > 1 else None
    return next((result for result in matches if result.benchmark.digest == digest), matches[0])


def load_reference_of_any_task(name: str) -> Result:
    """Load a reference by name from the first task that has it, starting with the main task."""
    for task in (get_main_task_name(), *list_tasks()):
        if any(reference.has_name(name) for reference in _iter_references(task)):
            return load_reference(task, name)
    return load_reference(get_main_task_name(), name)


def _iter_references(task: str) -> Iterator[_Reference]:
    """Yield a task's published results, then its baseline records.

    The records in results/<task>-<variant>/ are of another dataset, so their names may repeat.
    """
    for name, load_result in find_task(task).get_published_results().items():
        yield _Reference(name, name, load_result)
    root = get_resource_path("baselines/results")
    for directory in (root / task, *sorted(root.glob(f"{task}-*"))):
        variant = directory.name.removeprefix(task).removeprefix("-")
        prefix = f"baseline/{variant}" if variant else "baseline"
        for path in sorted(directory.glob("*.json")):
            name = f"baseline/{path.stem}"
            yield _Reference(name, f"{prefix}/{path.stem}", partial(Result.load, path), path)


def _flatten_score(score: Score) -> tuple[float, float, float]:
    """Return (mean, low, high). Format 1 may store a missing interval as one of zero width."""
    low, high = score.ci or (score.mean, score.mean)
    return score.mean, low, high


@cache
def _get_validator() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Result)
