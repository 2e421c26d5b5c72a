"""The rollout task's split, scores and runs."""

import json
from pathlib import Path

import evaluate
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers.support import make_wide_table, run_cli, run_cli_error, run_cli_json
from hypothesis import given
from hypothesis import strategies as st

import wormbench
from wormbench import Result, WormbenchError, rollout
from wormbench.tasks.rollout.benchmark import ChunkLayout
from wormbench.tasks.rollout.scoring import compute_crps

REGIONS = ["barrel", "motor", "visual"]


@pytest.fixture(scope="module")
def release(release_path):
    return rollout.load(release_path)


@pytest.fixture
def repeated_context(release):
    """A forecast that repeats each context."""
    return np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1))


def to_wide_table(release, forecast):
    sequence_ids, first_positions = release.get_start_keys()
    keys = {
        "sequenceId": sequence_ids.repeat(720),
        "itemPosition": (first_positions[:, None] + np.arange(720)).ravel(),
    }
    return pa.table(keys | dict(zip(REGIONS, forecast.reshape(-1, 3).T.astype(float), strict=True)))


def get_r2(result, lead_band):
    return result.breakdown["lead"][lead_band]["r2"]["mean"]


@pytest.mark.parametrize(
    ("sequence_count", "expected_validation"),
    [(3, [1]), (10, [1, 6]), (287, [0, 5, 7, 10, 11, 17, 19, 30])],
)
def test_split_matches_nethobench(sequence_count, expected_validation):
    shape = (sequence_count, 1)
    layout = ChunkLayout(np.arange(sequence_count), np.zeros(shape, int), np.ones(shape, bool))
    split = rollout.Benchmark(np.zeros((*shape, 1, 4), np.float32), ("a",), layout).split
    assert split["validation"][:8].tolist() == expected_validation
    assert len(split["train"]) == int(0.8 * sequence_count)


def test_windows_normalisation_and_starts_match_the_table(release):
    table = make_wide_table()
    values = np.column_stack([table[name] for name in REGIONS]).astype(np.float32)
    values = values.reshape(10, 1900, 3)
    chunks = values[:, :1800].reshape(10, 10, 180, 3)
    assert np.array_equal(release.tensor, chunks.mT)
    assert not release.tensor.flags.owndata
    contexts = chunks[release.split["train"], :, :90].reshape(-1, 3).astype(float)
    expected_moments = np.array([contexts.mean(0), contexts.std(0)])
    assert np.array(release.mean_and_sd) == pytest.approx(expected_moments)
    windows = list(release.iter_windows("validation"))
    assert len(windows) == 20
    assert release.denormalise(windows[3][1]) == pytest.approx(values[1, 630:720], abs=1e-4)
    assert release.can_start.sum(axis=1).tolist() == [6] * 10
    assert release.starts == [(1, 0), (1, 5), (6, 0), (6, 5)]
    assert np.array_equal(release.evaluated_rollouts[3], values[6, 900:1710])


def test_scores_match_a_direct_calculation_and_the_metric(release, repeated_context):
    result = rollout.score(repeated_context, release, realism=False)
    truth = release.normalise(release.evaluated_rollouts[:, 90:])
    forecast = release.normalise(repeated_context)
    errors = (forecast - truth) ** 2
    expected = {
        "10": 1 - errors[:2].sum() / (truth[:2] ** 2).sum(),
        "45": 1 - errors[2:].sum() / (truth[2:] ** 2).sum(),
    }
    assert result.per_unit == pytest.approx(expected, abs=1e-10)
    band = result.breakdown["lead"]["11-30"]
    expected_rmse = np.sqrt(errors[:, 10:30].reshape(2, -1).mean(1)).mean()
    assert band["rmse"]["mean"] == pytest.approx(expected_rmse)
    assert band["crps"]["mean"] == pytest.approx(np.sqrt(errors[:, 10:30]).mean())
    sequence_ids, _ = release.get_start_keys()
    metric = evaluate.load(wormbench.metric_path("rollout_skill"))
    metric.add(prediction=forecast[0], reference=truth[0], sequence=10)
    metric.add_batch(predictions=forecast[1:], references=truth[1:], sequence=sequence_ids[1:])
    assert metric.compute()["per_sequence"] == pytest.approx(expected, abs=1e-10)


@given(st.integers(0, 10**6), st.integers(2, 9))
def test_crps_matches_its_definition(seed, sample_count):
    values = np.random.default_rng(seed).normal(size=(sample_count + 1, 5))
    truth = values[0]
    samples = values[1:]
    pair_count = sample_count * (sample_count - 1)
    mean_distance = np.abs(samples[:, None] - samples).sum((0, 1)) / pair_count
    expected = np.abs(samples - truth).mean(0) - mean_distance / 2
    assert compute_crps(samples, truth) == pytest.approx(expected)


def test_every_file_type_gives_the_same_score(release, repeated_context):
    expected = rollout.score(repeated_context, release, realism=False).per_unit
    np.savez_compressed("forecast.npz", forecast=repeated_context)
    table = to_wide_table(release, repeated_context)
    extra_rows = make_wide_table().slice(0, 50).select(table.column_names)
    reordered_table = pa.concat_tables([extra_rows, table]).select(table.column_names[::-1])
    pq.write_table(reordered_table, "forecast.parquet")
    uppercase_table = table.rename_columns([name.upper() for name in table.column_names])
    pyarrow.csv.write_csv(uppercase_table, "forecast.csv")
    for name in ("forecast.npz", "forecast.parquet", "forecast.csv"):
        result = rollout.score(name, release, realism=False)
        assert result.per_unit == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda table: table.slice(1), "missing.*sequence 10, itemPosition 190, barrel"),
        (lambda table: table.drop_columns("motor"), "no column named motor"),
        (lambda table: table.append_column("motor", table["visual"]), "2 columns named motor"),
        (lambda table: pa.concat_tables([table, table.slice(5, 1)]), "repeats an itemPosition"),
    ],
)
def test_invalid_table_is_rejected(release, repeated_context, corrupt, expected_message):
    pyarrow.csv.write_csv(corrupt(to_wide_table(release, repeated_context)), "invalid.csv")
    with pytest.raises(WormbenchError, match=expected_message):
        rollout.score("invalid.csv", release)


def test_array_with_too_few_steps_is_rejected(release, repeated_context):
    with pytest.raises(WormbenchError, match="shape"):
        rollout.score(repeated_context[:, :60], release)


def test_copy_of_the_recording_is_suspect(release):
    result = rollout.score(release.evaluated_rollouts[:, 90:], release, realism=False)
    assert result.status == "suspect"


def test_normalised_submission_gets_a_note(release, repeated_context):
    result = rollout.score(release.normalise(repeated_context), release, realism=False)
    assert "normalised" in result.notes[0]


@pytest.mark.parametrize("growth", [1.085 ** np.arange(720), 1e29 * (np.arange(720) == 700)])
def test_diverging_rollout_gets_a_score_and_a_report(release_path, growth):
    forecast = np.random.default_rng(0).normal(size=(4, 720, 3))
    forecast[0] += growth[:, None]
    np.savez("forecast.npz", forecast)
    result = run_cli_json(
        "rollout", "score", "forecast.npz", "--data", release_path, "--report", "report.html"
    )
    assert result["score"]["mean"] < -1e30
    assert "this forecast" in Path("report.html").read_text("utf-8")


def test_baselines_score_as_the_simulated_process_implies(release, release_path):
    def run_baseline(model, *options):
        result_path = f"{model}.json"
        run_cli("rollout", "run", model, "--data", release_path, "--result", result_path, *options)
        return Result.load(result_path)

    persistence = run_baseline("persistence", "--no-realism")
    assert abs(persistence.comparisons["persistence"].mean) < 1e-6
    assert get_r2(persistence, "91-720") < -0.2

    var = run_baseline("var", "--no-realism", "--out", "var.npz")
    assert var.status == "checked"
    assert get_r2(var, "1") > 0.8
    assert abs(get_r2(var, "91-720")) < 0.02
    assert rollout.score("var.npz", release, realism=False).per_unit == var.per_unit

    noisy_var = run_baseline("var-noise", "--report", "report.html")
    compare_command = ("rollout", "compare", "var-noise.json", "var.json")
    crps_comparison = run_cli_json(*compare_command, "--measure", "crps")
    assert crps_comparison["wins"] == 2
    assert crps_comparison["verdict"] == "too few"
    assert "on 0 of 2 sequences" in run_cli(*compare_command).stdout
    realism = {
        name: scores["composite_score"] for name, scores in noisy_var.breakdown["realism"].items()
    }
    assert realism["this forecast"] > realism["white noise"]
    assert realism["other real data (ceiling)"] > realism["white noise"]
    assert "never ranked" in Path("report.html").read_text(encoding="utf-8")

    gru = run_baseline("gru", "--set", "steps=300", "--set", "width=8", "--short", "--no-realism")
    assert get_r2(gru, "1") > 0.3
    assert "different benchmarks" in run_cli_error("rollout", "compare", "gru.json", "var.json")


def test_model_receives_only_training_chunks_and_contexts(release):
    class InputLoggingModel:
        def fit(self, train):
            sequences = [np.unique(part.sequence).tolist() for part in train.split_validation()]
            context, _ = next(iter(train))
            Path("../fit.json").write_text(json.dumps([sequences, context.shape]))

        def predict(self, context, steps):
            call_index = len(list(Path("..").glob("context*")))
            np.save(f"../context{call_index}.npy", context)
            return np.zeros((len(context), steps, 3))

    result = rollout.run(InputLoggingModel, release, realism=False)
    assert json.loads(Path("../fit.json").read_text()) == [[[2, 3, 4, 5, 8, 9], [0, 7]], [90, 3]]
    # Each call has one start of each sequence, and the calls are in chronological order.
    calls = np.stack([np.load(path) for path in sorted(Path("..").glob("context*"))], axis=1)
    sequence_ids, positions = (keys.reshape(calls.shape[:2]) for keys in release.get_start_keys())
    assert calls.shape[1] > 1
    assert not np.diff(sequence_ids).any()
    assert (np.diff(positions) > 0).all()
    contexts = release.normalise(release.evaluated_rollouts[:, :90])
    assert calls.reshape(contexts.shape) == pytest.approx(contexts, abs=1e-6)
    assert result.score.mean == pytest.approx(0, abs=1e-6)
