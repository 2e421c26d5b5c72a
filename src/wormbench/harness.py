"""The Python API that every task shares: `run`, `score`, `compare`, `table` and so on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wormbench.core.aggregation import (
    MeasureComparison,
    aggregate_seeds,
    compare_measure_over_seeds,
    merge_results,
)
from wormbench.core.results import (
    Result,
    load_benchmark_references,
    load_key_references,
    load_reference,
    load_references,
)
from wormbench.core.significance import compare_results
from wormbench.core.stats import Comparison
from wormbench.core.task import TaskMetadata
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError
from wormbench.io import outputs
from wormbench.io.files import PathLike

if TYPE_CHECKING:
    import pandas

    from wormbench.atlas.graph import Graph
    from wormbench.core.conditions import ConditionContrast
    from wormbench.report.comparison import ComparisonTable
    from wormbench.runner.run import Run


class Harness:
    """One task's functions. `wormbench.task("classify")` returns them for any installed task."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._task = find_task(name)
        self.metadata = self._task.metadata

    def pop_task_options(self, options: dict[str, Any], function: str) -> dict[str, Any]:
        """Remove and return the task-specific options that `function` takes."""
        names = (option.name for option in self.metadata.options if option.of == function)
        return {name: options.pop(name) for name in names if name in options}

    def load(self, data: PathLike | None = None, **options: Any) -> Any:
        """Load the task's benchmark from a dataset directory or a Hub id."""
        return self._task.load_benchmark(data, **options)

    def score(self, predictions: Any, benchmark: Any = None, **options: Any) -> Result:
        """Score precomputed predictions."""
        benchmark = self._resolve_benchmark(benchmark, options)
        return self._task.score_predictions(predictions, benchmark, **options)

    def run(
        self,
        model: str | type,
        benchmark: Any = None,
        *,
        graph: "Graph | PathLike | None" = None,
        settings: Mapping[str, Any] | None = None,
        folds: Iterable[int] | None = None,
        out: PathLike | None = None,
        **options: Any,
    ) -> Result:
        """Fit a model fold by fold, check it, and score it.

        Args:
            model: A class, the name of a baseline, `file.py:Class` or `package.module:Class`.
            benchmark: The return value of `load`. By default, `load()` is called.
            graph: The wiring to give a model that has `uses_graph = True`.
            settings: Arguments for the model's constructor, and `seed` and `device`.
            folds: Run only these folds.
            out: The path to save the predictions to.
            **options: The other flags of the `run` command. `validate=True` scores validation
                units, `seeds=3` makes one result of three seeds, `debug=True` runs in this
                process, and `fits` takes an earlier run's weights. `jobs`, `image`, `resume` and
                task-specific options, such as `horizon`, work too.
        """
        from wormbench.runner.run import Run

        run = Run(model, graph, settings or {}, out)
        return self.run_all([run], benchmark, folds=folds, **options)[0]

    def run_all(
        self,
        runs: Sequence["Run"],
        benchmark: Any = None,
        *,
        folds: Iterable[int] | None = None,
        seeds: int = 1,
        **options: Any,
    ) -> list[Result]:
        """Execute several `Run`s as `run` does, with one worker pool for all their folds."""
        from wormbench.runner.options import RunOptions
        from wormbench.runner.run import execute_runs

        benchmark = self._resolve_benchmark(benchmark, options)
        task_options = self.pop_task_options(options, "run")
        task_options |= self.pop_task_options(options, "score")
        runs = [replace(run, options={**task_options, **run.options}) for run in runs]
        seed_runs = [seed_run for run in runs for seed_run in run.expand_seeds(seeds)]
        with ExitStack() as stack:
            for index, run in enumerate(seed_runs):
                if run.out:
                    kind = outputs.define_predictions_kind(
                        benchmark, self.metadata.prediction_fields
                    )
                    temporary_path = stack.enter_context(outputs.stage_predictions(run.out, kind))
                    seed_runs[index] = replace(run, out=temporary_path)
            results = execute_runs(self.name, seed_runs, benchmark, folds, RunOptions(**options))
        starts = range(0, len(results), seeds)
        return [aggregate_seeds(results[start : start + seeds]) for start in starts]

    def check(self, model: str | type, benchmark: Any = None, **options: Any) -> dict[str, str]:
        """Fit, save, reload and probe a model on a small benchmark, and raise if it fails.

        Args:
            model: As for `run`.
            benchmark: The benchmark to sample from. By default, the sample is simulated.
            **options: `graph`, `settings`, `image`, and task-specific options.

        Returns:
            The outcome of each check, by name.
        """
        from wormbench.runner import run_cache

        load_options = self.pop_task_options(options, "load")
        full_benchmark = self._resolve_benchmark(benchmark, load_options) if benchmark else None
        sample = self._task.get_sample_benchmark(full_benchmark)
        benchmark = self._resolve_benchmark(sample, load_options)
        defaults = {"fresh": True, "check_saving": True, "progress": False}
        options = defaults | _build_headline_only_options(self.metadata) | options
        folds = [0] if self.metadata.has_folds else None
        try:
            result = self.run(model, benchmark, folds=folds, **options)
        except WormbenchError as error:
            raise WormbenchError(str(error)) from None  # there is nothing to resume
        run_cache.remove_runs(
            run for run in run_cache.list_runs() if run.name == result.provenance.run
        )
        if result.status == "suspect":
            raise WormbenchError(" ".join(result.notes))
        outcomes = {
            "contract": f"passed: {result.label} was fitted, and its outputs have a valid format",
            "saving": "passed: it was saved and loaded again",
            "leaks": f"passed: {result.provenance.shown}",
        }
        if result.notes:
            outcomes["notes"] = " ".join(result.notes)
        return outcomes

    def compare(
        self,
        first: Any,
        second: Any,
        data: Any = None,
        *,
        measure: str | None = None,
        **options: Any,
    ) -> Comparison:
        """Return `first` minus `second`, paired by the task's units.

        Each is a result, its file, the name of a reference, or predictions. `data`, a benchmark or
        its directory, is needed only to score predictions. `measure` selects another of the task's
        measures, and `options` go to `load` and `score`.
        """
        first, second = self.resolve_results([first, second], data, **options)
        return self.compare_on_measure(first, second, measure)[-1]

    def compare_on_measure(
        self, first: Result, second: Result, measure: str | None = None
    ) -> MeasureComparison:
        """Return the measure's name, both results scored by it, and their difference."""
        if measure and measure not in self.metadata.measures:
            raise WormbenchError(
                f"{self.name} has no measure named {measure!r}. "
                f"Its measures: {', '.join(self.metadata.measures) or 'only the headline score'}."
            )
        if not measure or measure == self.metadata.measures[0]:
            label = find_task(first.task).metadata.measure
            return label, first, second, compare_results(first, second)
        compare_runs = partial(self._task.compare_on_measure, measure=measure)
        return compare_measure_over_seeds(compare_runs, first, second, measure)

    def conditions(
        self,
        first: Any,
        second: Any = None,
        data: Any = None,
        *,
        control: str | None = None,
        **options: Any,
    ) -> list["ConditionContrast"]:
        """Compare conditions, such as genotypes, on `first`'s score or on its gain over `second`.

        The arguments are those of `compare`. Each condition is compared with `control`, or else
        every pair is. Each comparison has an interval, and a permutation test over the units,
        which is paired if they have both conditions. Its `neurons` compare each neuron.
        """
        from wormbench.core.conditions import compare_conditions

        entries = [first] if second is None else [first, second]
        return compare_conditions(self.resolve_results(entries, data, **options), control)

    def resolve_results(
        self, entries: Sequence[Any], data: Any = None, **options: Any
    ) -> list[Result]:
        """Convert each entry (a result, its file, a reference name or predictions) to a result."""
        load_options = self.pop_task_options(options, "load")
        # A comparison needs only the headline score.
        options = _build_headline_only_options(self.metadata) | options
        defaults = {option.name: option.default for option in self.metadata.options}
        is_benchmark_specified = data or any(
            value != defaults[name] for name, value in load_options.items()
        )

        @cache
        def get_benchmark() -> Any:
            return self._resolve_benchmark(data, dict(load_options))

        def score_predictions(predictions: Any) -> Result:
            return self.score(predictions, get_benchmark(), **options)

        items = [_resolve_entry(entry, score_predictions) for entry in entries]

        def get_digest() -> str | None:
            for item in items:
                if isinstance(item, Result):
                    return item.benchmark.digest
            return get_benchmark().identity.digest if is_benchmark_specified else None

        return [
            item if isinstance(item, Result) else load_reference(self.name, item, get_digest)
            for item in items
        ]

    def merge(self, results: Iterable[Result | PathLike], partial: bool = False) -> Result:
        """Merge the results of separately run folds. Raise if data, code or settings differ."""
        loaded = [item if isinstance(item, Result) else Result.load(item) for item in results]
        return merge_results(loaded, partial)

    def export(self, path: PathLike, benchmark: Any = None) -> list[Path]:
        """Write plain files from which to make a submission without wormbench."""
        return outputs.write_export(
            Path(path), partial(self._task.export_inputs, benchmark or self.load())
        )

    def build_comparison_table(
        self, results: Any, data: Any = None, references: bool = False, **options: Any
    ) -> "ComparisonTable":
        """Return the comparison that `table` and the reports present."""
        from wormbench.report.comparison import ComparisonTable, name_results

        if isinstance(results, Result | str | Path):
            results = [results]
        entries = list(results.values() if isinstance(results, Mapping) else results)
        task_name = next((entry.task for entry in entries if isinstance(entry, Result)), self.name)
        harness = Harness(task_name)
        resolved = harness.resolve_results(entries, data, **options)
        names: list[str | None]
        if isinstance(results, Mapping):
            names = list(map(str, results))
        else:
            names = [
                entry if isinstance(entry, str) and not Path(entry).is_file() else None
                for entry in entries
            ]
        results_by_name = name_results(resolved, names)
        if references and resolved:
            results_by_name |= load_key_references(resolved[0].task, resolved[0].benchmark.digest)
        return ComparisonTable(results_by_name)

    def table(
        self, results: Any, data: Any = None, *, references: bool = False, **options: Any
    ) -> "pandas.DataFrame":
        """Return one row per result, with its score and its paired difference from row 0.

        Args:
            results: A list of anything that `compare` takes, or a dict of these by name.
            data: A benchmark or its directory. It is needed only to score predictions.
            references: Add the best reference, the best published one, and the simple baselines.
            **options: Passed to `load` and `score`.
        """
        import pandas

        rows = self.build_comparison_table(results, data, references, **options).to_records()
        return pandas.DataFrame(rows).astype({"wins": "Int64"})

    def write_report(
        self, result: Any, path: PathLike, predictions: Any = None, benchmark: Any = None
    ) -> None:
        """Write a self-contained HTML page on a result, or on a list of results side by side.

        With a single result and its `predictions`, the page may plot some of them.
        """
        from wormbench.report import html

        outputs.REPORT.check(path)
        table = self.build_comparison_table(result, benchmark)
        if predictions is not None:
            benchmark = benchmark or self.load()
        if table.differences:
            page = html.render_comparison_report(table)
        else:
            page = html.render_report(table.first, predictions, benchmark)
        outputs.REPORT.write_text(path, page)

    def save_figures(
        self,
        result: Any,
        folder: PathLike,
        format: str = "pdf",
        predictions: Any = None,
        benchmark: Any = None,
    ) -> list[Path]:
        """Save the figures of `write_report` as `pdf` or `svg`, and return their paths."""
        from wormbench.report import html

        table = self.build_comparison_table(result, benchmark)
        if predictions is not None:
            benchmark = benchmark or self.load()
        return html.save_figures(table, Path(folder), format, predictions, benchmark)

    def references(self, benchmark: Any = None) -> dict[str, Result]:
        """Return the published scores and baseline records: all, or those on `benchmark`."""
        if benchmark is None:
            return dict(load_references(self.name))
        return load_benchmark_references(self.name, benchmark.identity.digest)

    def _resolve_benchmark(self, benchmark: Any, options: dict[str, Any]) -> Any:
        """Return a benchmark from an instance or a location, popping the `load` options."""
        load_options = {
            name: value
            for name, value in self.pop_task_options(options, "load").items()
            if value is not None
        }
        if not hasattr(benchmark, "identity"):
            return self.load(benchmark, **load_options)
        if load_options:
            return self._task.apply_load_options(benchmark, **load_options)
        return benchmark


def task(name: str) -> Harness:
    """Return the API of a built-in or installed task, as in `task("classify").run`."""
    return Harness(name)


def build_lazy_exports(
    namespace: Mapping[str, Any], module_by_name: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a module's `__getattr__` and `__dir__`, which import each name on first use."""

    def get_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(import_module(module_by_name[name]), name)

    def list_attributes() -> list[str]:
        return sorted(name for name in (*namespace, *module_by_name) if not name.startswith("_"))

    return get_attribute, list_attributes


def _build_headline_only_options(metadata: TaskMetadata) -> dict[str, Any]:
    """Return the `score` options that disable every computation but the headline score."""
    return {
        option.name: False
        for option in metadata.options
        if option.of == "score" and option.default is True
    }


def _resolve_entry(entry: Any, score_predictions: Callable[[Any], Result]) -> Result | str:
    """Return `entry` as a result, or as a reference name if it is a path to no file."""
    if isinstance(entry, Result):
        return entry
    if not isinstance(entry, str | Path):
        return score_predictions(entry)
    if not Path(entry).is_file():
        return str(entry)
    return Result.load(entry) if Path(entry).suffix.lower() == ".json" else score_predictions(entry)
