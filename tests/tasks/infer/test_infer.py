"""The infer task: the inputs of a model, the scores, the leak screen and the exports."""

import csv
from dataclasses import replace
from pathlib import Path

import evaluate
import numpy as np
import pytest
from datasets import load_dataset
from helpers.support import run_cli, run_cli_error, run_cli_json
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

import wormbench
from wormbench import WormbenchError, infer
from wormbench.atlas.anatomy import get_neuron_class
from wormbench.worms.variants import build_causal_variant

AVA_FOLD = 9  # among the 45 classes of the official neurons


@pytest.fixture(scope="module")
def five_class_benchmark(five_class_dataset_path):
    return infer.load(five_class_dataset_path)


def infer_from_other_classes(benchmark):
    """Infer each neuron as a fraction of the mean of the other classes."""
    classes = np.array([get_neuron_class(neuron) for neuron in benchmark.neurons])
    is_other_class = classes[:, None] != classes
    weights = is_other_class / is_other_class.sum(axis=0)
    return {animal.id: 0.3 * animal.x @ weights for animal in benchmark.animals}


def compute_oracle_r2(traces, animal, columns):
    """Average scikit-learn's R² of each neuron, weighted by its sum of squares."""
    scores = []
    weights = []
    for column in columns:
        mask = animal.mask[:, column]
        if mask.any():
            recorded = animal.x[mask, column].astype(float)
            inferred = traces[mask, column].astype(float)
            scores.append(r2_score(recorded, np.nan_to_num(inferred)))
            weights.append(recorded.var() * len(recorded))
    return np.average(scores, weights=weights)


def map_traces(transform, predictions):
    return {animal_id: transform(traces) for animal_id, traces in predictions.items()}


def smooth_traces(x):
    return sum(np.roll(x, shift, axis=0) for shift in range(-2, 3)) / 5


def test_classes_match_the_published_table(shared, small_benchmark):
    with (shared / "classify/neurons.csv").open() as file:
        assert all(get_neuron_class(row["name"]) == row["class"] for row in csv.DictReader(file))
    folds = infer.folds(small_benchmark)
    assert len(folds) == 45
    assert folds[AVA_FOLD].name == "AVA"
    assert sorted(column for fold in folds for column in fold.columns) == list(range(89))


def test_predictions_are_independent_of_the_hidden_neurons(five_class_benchmark):
    class InputHashModel:
        """Its predictions change with any byte of its inputs."""

        uses_graph = True

        def fit(self, train):
            import hashlib
            import pickle

            assert train.hidden == ("AVAL", "AVAR")
            assert train.graph.chem.shape == (302, 302)
            assert not any(animal.mask[:, train.hidden_columns].any() for animal in train)
            self.training_digest = hashlib.sha256(pickle.dumps(train)).digest()

        def predict(self, x, mask):
            import zlib

            seed = zlib.crc32(self.training_digest + x.tobytes() + mask.tobytes())
            return np.random.default_rng(seed).normal(size=x.shape)

    def perturb_columns(animal, columns):
        x = animal.x.copy()
        mask = animal.mask.copy()
        x[:, columns] = np.sin(np.arange(len(x)))[:, None]
        mask[:, columns] = True
        x[:7, columns] = 0
        mask[:7, columns] = False
        return replace(animal, x=x, mask=mask)

    def infer_ava(perturbed_columns):
        animals = tuple(
            perturb_columns(animal, perturbed_columns) for animal in five_class_benchmark.animals
        )
        benchmark = replace(five_class_benchmark, animals=animals)
        infer.run(InputHashModel, benchmark, folds=[1], out="out.npz")
        return np.array(list(np.load("out.npz").values()))[..., 2:4]

    expected = infer_ava(perturbed_columns=[])
    assert np.isfinite(expected).all()
    assert np.array_equal(expected, infer_ava(perturbed_columns=[2, 3]))
    assert not np.array_equal(expected, infer_ava(perturbed_columns=[4]))


def test_model_cannot_open_the_dataset(five_class_dataset_path):
    method = f"lambda self, train: wormbench.load({str(five_class_dataset_path)!r})"
    Path("reader.py").write_text(f"import wormbench\nclass M:\n    fit = predict = {method}")
    stderr = run_cli_error("infer", "run", "reader.py:M", "--data", five_class_dataset_path)
    assert "test data" in stderr


@given(st.integers(0, 1000), st.sets(st.integers(0, 4), min_size=1))
def test_scores_match_scikit_learn(five_class_benchmark, seed, selected_folds):
    rng = np.random.default_rng(seed)
    animals = five_class_benchmark.animals
    folds = infer.folds(five_class_benchmark)
    columns = [column for fold in selected_folds for column in folds[fold].columns]
    predictions = {animal.id: np.full(animal.x.shape, np.nan) for animal in animals}
    for traces in predictions.values():
        noise = rng.normal(size=(len(traces), len(columns)))
        traces[:, columns] = np.where(noise > 2, np.nan, noise)
    result = infer.score(predictions, five_class_benchmark, partial=True)
    expected = {
        animal.id: compute_oracle_r2(predictions[animal.id], animal, columns)
        for animal in animals
        if animal.mask[:, columns].any()
    }
    assert result.per_unit == pytest.approx(expected)
    assert result.partial == (len(selected_folds) < 5)
    assert result.filled > 0
    class_rows = result.breakdown["class"].values()
    assert sum(row["r2"] * row["weight"] for row in class_rows) == pytest.approx(result.score.mean)


def test_zeros_and_nans_both_score_zero(five_class_benchmark):
    predictions = {animal.id: np.zeros(animal.x.shape) for animal in five_class_benchmark.animals}
    assert infer.score(predictions, five_class_benchmark).score.mean == pytest.approx(0, abs=1e-9)
    for traces in predictions.values():
        traces[1:] = np.nan
    assert infer.score(predictions, five_class_benchmark).score.mean == pytest.approx(0, abs=1e-9)


def test_gain_in_one_class_is_a_tie_over_classes(small_benchmark, small_dataset_path):
    predictions = {animal.id: np.zeros(animal.x.shape) for animal in small_benchmark.animals}
    np.savez("zero.npz", **predictions)
    columns = infer.folds(small_benchmark)[AVA_FOLD].columns
    for animal in small_benchmark.animals:
        predictions[animal.id][:, columns] = animal.x[:, columns]
    np.savez("ava.npz", **predictions)
    command = ("infer", "compare", "ava.npz", "zero.npz", "--data", small_dataset_path)
    comparison = run_cli_json(*command)
    assert comparison["verdict"] == "better"
    assert comparison["over_classes"]["verdict"] == "tied"
    assert comparison["over_classes"]["mean"] == pytest.approx(comparison["mean"])
    assert "higher on 1 of 45 classes" in run_cli(*command).stdout
    stdout = run_cli(
        "infer", "score", "ava.npz", "--by", "class", "--data", small_dataset_path
    ).stdout
    assert "over classes" in stdout
    assert stdout.split("Animals\n")[1].split()[:2] == ["AVA", "1.0000"]


def test_results_of_different_classes_are_not_compared(five_class_benchmark):
    def score_column(column):
        predictions = map_traces(
            lambda traces: np.where(np.arange(10) == column, traces, np.nan),
            infer_from_other_classes(five_class_benchmark),
        )
        return infer.score(predictions, five_class_benchmark, partial=True)

    with pytest.raises(WormbenchError, match="different folds"):
        infer.compare(score_column(0), score_column(2))


def test_submission_without_an_animal_is_rejected(five_class_benchmark):
    predictions = infer_from_other_classes(five_class_benchmark)
    del predictions[five_class_benchmark.animals[0].id]
    with pytest.raises(WormbenchError, match="1 of 6 animals are missing"):
        infer.score(predictions, five_class_benchmark)


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (np.transpose, "transposed"),
        (lambda traces: traces + np.inf, "infinite"),
        (lambda traces: traces * np.nan, "nothing to score"),
        (lambda traces: np.where(np.arange(10) < 2, np.nan, traces), "Every entry of AIB is NaN"),
    ],
)
def test_invalid_traces_are_rejected(five_class_benchmark, transform, expected_message):
    predictions = map_traces(transform, infer_from_other_classes(five_class_benchmark))
    with pytest.raises(WormbenchError, match=expected_message):
        infer.score(predictions, five_class_benchmark)


def test_unsuitable_dataset_is_rejected(small_benchmark):
    with pytest.raises(WormbenchError, match="z-scored"):
        infer.score(
            infer_from_other_classes(small_benchmark), build_causal_variant(small_benchmark)
        )
    two_neuron_animals = tuple(
        replace(animal, x=animal.x[:, :2].copy(), mask=animal.mask[:, :2].copy())
        for animal in small_benchmark.animals
    )
    with pytest.raises(WormbenchError, match="two classes"):
        infer.folds(replace(small_benchmark, animals=two_neuron_animals, neurons=("AVAL", "AVAR")))


@pytest.mark.parametrize(
    ("combine", "is_copy"),
    [
        (lambda recorded, inferred: inferred, False),
        (lambda recorded, inferred: np.tanh(smooth_traces(inferred)), False),
        (lambda recorded, inferred: recorded, True),
        (lambda recorded, inferred: -1e-6 * recorded, True),
        (lambda recorded, inferred: inferred + 0.02 * recorded, True),
        (lambda recorded, inferred: smooth_traces(recorded), True),
        (lambda recorded, inferred: recorded[:, ::-1], True),  # the left or right partner
    ],
)
def test_only_copies_are_suspect(official_benchmark, combine, is_copy):
    predictions = infer_from_other_classes(official_benchmark)
    columns = infer.folds(official_benchmark)[AVA_FOLD].columns
    for animal in official_benchmark.animals:
        traces = predictions[animal.id]
        traces[:, columns] = combine(animal.x[:, columns], traces[:, columns])
    result = infer.score(predictions, official_benchmark)
    assert (result.status == "suspect") == is_copy
    if is_copy:
        assert len(result.notes) == 1
        assert "for AVA follow" in result.notes[0]
    else:
        assert result.notes == []


def test_dataset_configs_export_and_metric_are_consistent(
    five_class_benchmark, five_class_dataset_path, tmp_path
):
    def load_config(name, split=None):
        return load_dataset(
            str(five_class_dataset_path), name, split=split or name, cache_dir=tmp_path
        )

    benchmark = five_class_benchmark
    metric = evaluate.load(wormbench.metric_path())
    predictions = infer_from_other_classes(benchmark)
    for row in load_config("infer", "animals").with_format("numpy"):
        traces = predictions[str(row["animal"])]
        metric.add(prediction=traces, reference=row["x"], mask=row["mask"], animal=row["animal"])
    expected_scores = infer.score(predictions, benchmark).per_unit
    assert metric.compute()["per_animal"] == pytest.approx(expected_scores)

    train = infer.training_set(benchmark, 1)
    anatomy = np.load(infer.export("files", benchmark)[-1])
    assert load_config("infer_folds")[1] == {
        "fold": 1,
        "class": "AVA",
        "hidden": list(train.hidden),
        "columns": np.flatnonzero(anatomy["fold"] == 1).tolist(),
    }
    assert list(load_config("cells")["neuron"]) == list(train.cells) == anatomy["cells"].tolist()
    load_config("wiring").to_csv("wiring.csv")
    assert infer.graph(benchmark, "wiring.csv").digest == train.graph.digest
    assert np.array_equal(anatomy["chem"], train.graph.chem)
    assert np.array_equal(train.graph.gap[:10, :10], benchmark.graph("connectome").gap)


def test_graph_of_the_recorded_neurons_is_padded(five_class_benchmark):
    recorded_graph = five_class_benchmark.graph("connectome")
    padded_graph = infer.graph(five_class_benchmark, recorded_graph)
    assert padded_graph.chem.shape == (302, 302)
    assert padded_graph.chem.sum() == recorded_graph.chem.sum()
    with pytest.raises(WormbenchError, match="must cover the 10 neurons"):
        infer.graph(five_class_benchmark, wormbench.Graph(np.eye(3), np.eye(3)))
