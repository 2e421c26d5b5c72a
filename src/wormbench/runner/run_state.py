"""Track one run: create its jobs, collect their results, and build its `Result`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from wormbench.core.aggregation import apply_single_seed_threshold
from wormbench.core.results import GraphId, Provenance, Result
from wormbench.errors import sanitize_text
from wormbench.runner import journal
from wormbench.runner.environment import PACKAGE_DIRECTORY
from wormbench.runner.isolation.variables import select_dependencies
from wormbench.runner.job import Job, JobResult
from wormbench.runner.options import RunOptions
from wormbench.runner.plan import DisqualifiedError, RunPlan
from wormbench.runner.prepared_model import PreparedModel
from wormbench.runner.run_cache import CachedRun, RunDirectory

MAX_RECORDED_FILES = 200
UNKNOWN_TRAINING_NOTE = (
    "Its fit never read the training data, so we cannot know what it was trained on."
)
SEED_DEPENDENCE_NOTE = (
    "It declares deterministic = True, but another seed changed its predictions, so it is treated "
    "as stochastic."
)
PARTIAL_ISOLATION_NOTE = (
    "This system could check only the files that Python itself opened, and not those that native "
    "libraries or subprocesses did."
)
DEBUG_NOTE = "It ran in the caller's process, within reach of the test data, so it is not checked."
REUSED_FITS_NOTE = "Its weights come from an earlier run of other code, so it is not checked."


@dataclass
class RunState:
    model: PreparedModel
    plan: RunPlan
    directory: RunDirectory
    options: RunOptions
    harness_digest: str  # of wormbench's source when the run started
    cached_run: CachedRun | None = None  # the run that `options.fits` names
    job_results: dict[str, JobResult] = field(default_factory=dict)  # by fit name

    def create_jobs(self) -> list[Job]:
        """Return one job for each fit of the plan."""
        model = self.model
        cached_run = self.cached_run
        first_scored_spec = next(spec for spec in self.plan.fit_specs if spec.scored)
        # The test suite checks the baselines' declarations.
        checks_determinism = not (model.is_baseline or self.options.debug)
        return [
            Job(
                label=self._format_job_label(spec.name),
                run_name=self.directory.path.name,
                fit_spec=spec,
                sandbox=model.sandbox,
                model_fields=model.fields,
                initial_entries=model.journal_entries,
                cached_state=cached_run.read_state(spec.name) if cached_run else None,
                cached_directory=cached_run.find_fit_directory(spec.name) if cached_run else None,
                check_saving=self.options.check_saving,
                check_determinism=checks_determinism and spec is first_scored_spec,
                model_package=None if model.sandbox.image else model.description.get("package"),
                source_fingerprints=self.plan.source_fingerprints,
            )
            for spec in self.plan.fit_specs
        ]

    def add_job_result(self, job: Job, job_result: JobResult) -> None:
        """Record `job_result`. Raise if its outputs are invalid or its inputs are inconsistent."""
        self.job_results[job.fit_spec.name] = replace(job_result, state={}, logs={})
        try:
            self.plan.validate_outputs(job.fit_spec, job_result.outputs)
        except DisqualifiedError as error:
            lines = [str(error), *_build_training_mode_notes([job_result])]
            raise DisqualifiedError("\n".join(lines)) from None
        journal.check_consistency(self._list_journal_entries())

    def build_result(self) -> Result:
        """Return the task's result, with its provenance and the status that the checks support."""
        entries = self._list_journal_entries()
        if not self.options.scheduler:
            # Each fold may read a different file, so equal digests do not rule out an edit.
            data_entries = (entry for entry in entries if not entry.name.endswith(".py"))
            if changed_file := journal.find_changed_file(data_entries):
                raise journal.InconsistentInputsError(journal.format_change_message(changed_file))
        result = self.plan.build_result(
            {name: job_result.outputs for name, job_result in self.job_results.items()}
        )
        scored = [self.job_results[spec.name] for spec in self.plan.fit_specs if spec.scored]
        provenance = self._build_provenance(result.provenance, scored, entries)
        if provenance.shown and result.status == "self-reported":
            result = replace(result, status="verified" if self.model.sandbox.image else "checked")
        notes = [*result.notes, *self._build_notes(provenance, scored, entries)]
        return apply_single_seed_threshold(replace(result, provenance=provenance, notes=notes))

    def record_failure(self, error: BaseException) -> bool:
        """Mark the run void if its jobs cannot be reused. Return whether it can be resumed."""
        is_void = isinstance(error, DisqualifiedError | journal.InconsistentInputsError)
        is_local = not self.options.scheduler
        if is_void or (is_local and journal.find_changed_file(self._list_journal_entries())):
            self.directory.write_status("void")
            return False
        return True

    def _format_job_label(self, fit_name: str) -> str:
        """Return a label such as "gnn (connectome), seed 1, fold 0"."""
        model = self.model
        graph = self.plan.graph
        label = f"{model.name} ({graph.name})" if graph and model.uses_graph else model.name
        if seed := model.fields["seed"]:
            label += f", seed {seed}"
        prefix = fit_name.rstrip("0123456789")
        spaced_name = f"{prefix} {fit_name.removeprefix(prefix)}".strip()
        return f"{label}, {spaced_name}"

    def _list_journal_entries(self) -> list[journal.Entry]:
        entries = list(self.model.journal_entries)
        for job_result in self.job_results.values():
            entries += job_result.journal_entries
        return entries

    def _build_provenance(
        self, provenance: Provenance, scored: Sequence[JobResult], entries: list[journal.Entry]
    ) -> Provenance:
        """Complete the task's `provenance` from the scored jobs and the journal."""
        model = self.model
        graph = self.plan.graph if model.uses_graph else None
        mechanisms = ", ".join(sorted(journal.select_digests(entries, "isolation")))
        variable_names = sorted(select_dependencies(model.variable_digests, model.source, entries))
        is_deterministic = all(job_result.deterministic for job_result in scored)
        is_trained = all(job_result.trained for job_result in scored)
        return replace(
            provenance,
            graph=GraphId(graph.name, graph.description, graph.digest) if graph else None,
            settings=model.fields["settings"],
            seed=model.fields["seed"],
            deterministic=is_deterministic and (model.is_baseline or not self.options.debug),
            isolation="container" if model.sandbox.image else mechanisms or None,
            environment={name: model.variable_digests[name] for name in variable_names},
            device=", ".join(sorted({job_result.device for job_result in scored})),
            seconds=round(sum(job_result.seconds for job_result in scored), 2),
            code=model.code_digest,
            harness=self.harness_digest,
            files=self._collect_file_digests(entries),
            libraries=journal.select_digests(entries, "library"),
            image=model.sandbox.image,
            shown=None if self.options.debug or self.cached_run else self.plan.guarantee,
            unknown_training=not is_trained and not model.is_baseline,
            pretrained=model.pretrained,
            run=self.directory.path.name,
        )

    def _build_notes(
        self, provenance: Provenance, scored: Sequence[JobResult], entries: list[journal.Entry]
    ) -> list[str]:
        notes = []
        if provenance.unknown_training:
            notes.append(UNKNOWN_TRAINING_NOTE)
        if self.options.debug:
            notes.append(DEBUG_NOTE)
        if self.cached_run:
            notes.append(REUSED_FITS_NOTE)
        notes += _build_training_mode_notes(scored)
        if any(job_result.outputs.metadata.get("seed_dependent") for job_result in scored):
            notes.append(SEED_DEPENDENCE_NOTE)
        mechanisms = journal.select_digests(entries, "isolation")
        if any(name.endswith("audit-hook") for name in mechanisms):
            notes.append(PARTIAL_ISOLATION_NOTE)
        return notes

    def _collect_file_digests(self, entries: list[journal.Entry]) -> dict[str, str]:
        """Return the digests of the model's files, by short paths that hide user directories."""
        if self.model.is_baseline:
            return {}
        digests = {}
        base_directory = Path.cwd()
        if model_file := self.model.fields["model"].get("file"):
            base_directory = Path(model_file).parent
            digests[Path(model_file).name] = self.model.sent_code_digest[:16]
        for entry in sorted(entry for entry in entries if entry.kind == "read"):
            path = Path(entry.name)
            if path.is_relative_to(PACKAGE_DIRECTORY):
                continue
            is_inside = path.is_relative_to(base_directory)
            parts = path.relative_to(base_directory).parts if is_inside else path.parts[-2:]
            digests[sanitize_text("/".join(parts))] = entry.digest[:16]
        return dict(list(digests.items())[:MAX_RECORDED_FILES])


def _build_training_mode_notes(job_results: Sequence[JobResult]) -> list[str]:
    """Return one note if any job found a PyTorch module in training mode, and otherwise none."""
    for job_result in job_results:
        if module_names := job_result.outputs.metadata.get("training_mode"):
            return [
                f"{module_names} answered in training mode, with dropout or batch normalisation "
                "on. Call .eval() on it before it predicts."
            ]
    return []
