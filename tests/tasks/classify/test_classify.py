"""The classify task's data, scores and runs, against the atlas tables and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import load_dataset
from helpers.support import CLASSIFIERS, ROOT, run_cli, run_cli_error, run_cli_json, run_python
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

from wormbench import Result, WormbenchError, classify
from wormbench.classify import TYPES, standardised
from wormbench.leaderboard.store import Leaderboard
from wormbench.tasks.classify.features import Activity, Traces, compute_interval_histograms
from wormbench.tasks.classify.reproduction import build_overview_tables
from wormbench.tasks.classify.submission import write_submission

ATLAS = classify.Benchmark()


def make_predictions(seed, copy_probability=0.6):
    """Predict each neuron's true type with `copy_probability`, and a random type otherwise."""
    rng = np.random.default_rng(seed)
    return {
        neuron: true_type if rng.random() < copy_probability else str(rng.choice(TYPES))
        for neuron, true_type in ATLAS.types.items()
    }


def write_predictions(path, predictions):
    rows = [f"{neuron},{neuron_type}\n" for neuron, neuron_type in predictions.items()]
    Path(path).write_text("neuron,type\n" + "".join(rows))
    return path


def pivot_edges(edges, sender_column, receiver_column, value_column):
    """Return a [sender, receiver] matrix without self-loops, with NaN for absent pairs."""
    edges = edges[edges[sender_column] != edges[receiver_column]]
    matrix = edges.pivot(index=sender_column, columns=receiver_column, values=value_column)
    return matrix.reindex(index=ATLAS.neurons, columns=ATLAS.neurons).to_numpy()


def test_neurons_and_folds_match_the_published_tables(shared):
    neurons = pd.read_csv(shared / "classify/neurons.csv", index_col="name")
    assert ATLAS.neurons == tuple(neurons.index)
    assert ATLAS.types == neurons["type"].to_dict()
    assert ATLAS.classes == neurons["class"].to_dict()
    assert ATLAS.get_feature("spatial") == pytest.approx(neurons[["x", "y", "z"]].to_numpy())
    stimulated_neurons = tuple(neurons.index[neurons.stimulated_wt == 1])
    assert ATLAS.get_covered_neurons("connection") == stimulated_neurons
    splits = pd.read_csv(shared / "classify/splits_300.csv", index_col="name")
    for split in ("grouped", "stratified"):
        for index, fold in classify.load(split=split).folds.items():
            assert fold.test == tuple(splits.index[splits[f"{split}_seed0"] == index])
    for index, fold in classify.load(split="holdouts").folds.items():
        roles = splits[f"holdout_seed{42 + index}"]
        assert fold.test == tuple(roles.index[roles == "test"])
        assert fold.validation == (tuple(roles.index[roles == "val"]),)


def test_connections_and_anatomy_match_the_atlas_tables(shared):
    functional = pd.read_csv(shared / "classify/functional_wt.csv")
    expected = pivot_edges(functional, "stimulated", "responder", "dff")
    np.testing.assert_allclose(ATLAS.get_feature("connection"), expected)
    np.testing.assert_allclose(ATLAS.get_feature("response"), expected.T)
    edges = pd.read_csv(shared / "classify/anatomy_summed_clean.csv")
    chem, gap = (
        np.nan_to_num(pivot_edges(edges[edges.type == synapse_type], "pre", "post", "synapses"))
        for synapse_type in ("chemical", "electrical")
    )
    expected_anatomy = np.log1p(np.hstack([chem, chem.T, gap]))
    np.testing.assert_allclose(ATLAS.get_feature("anatomy"), expected_anatomy)
    assert np.expm1(ATLAS.get_feature("degrees")[:, 3]) == pytest.approx((chem > 0).sum(axis=0))
    assert (ATLAS.graph("signal-propagation").chem > 0).sum() == 1151
    # The reference value sets unmeasured pairs to zero.
    assert round(run_cli_json("classify", "features")["similarity"]["all neurons"], 3) == 0.326


def test_grouped_split_keeps_each_class_whole():
    for fold in ATLAS.folds.values():
        class_sets = [
            {ATLAS.classes[neuron] for neuron in neurons}
            for neurons in (fold.test, *fold.validation)
        ]
        assert sum(map(len, class_sets)) == len(set().union(*class_sets)) == 117


def test_standardised_distinguishes_unmeasured_from_zero():
    x = standardised(np.array([[0.0, 5], [np.nan, 5], [1, 5], [-1, 5]]))
    assert x.shape == (4, 2)
    assert x[0, 0] == x[1, 0]
    assert x[0, 1] != x[1, 1]


def test_rewired_graph_keeps_each_neurons_degree():
    real = ATLAS.graph("signal-propagation")
    rewired = ATLAS.graph("rewired:0:signal-propagation")
    assert (real.neighbours.sum(axis=1) == rewired.neighbours.sum(axis=1)).all()
    assert (real.neighbours & rewired.neighbours).sum() < 0.4 * real.neighbours.sum()


@given(st.integers(0, 10**6))
def test_histograms_match_a_reference_loop(seed):
    rng = np.random.default_rng(seed)
    trace = rng.normal(size=250)
    trace[rng.integers(250)] = np.nan
    expected = []
    for window in trace[:240].reshape(6, 40):
        is_above = [value > window.mean() + window.std() for value in window]
        events = [frame for frame in range(1, 40) if is_above[frame] and not is_above[frame - 1]]
        intervals = np.diff(events).tolist()
        if len(intervals) >= 3:
            expected.append([intervals.count(length) / len(intervals) for length in range(2, 39)])
    histograms = compute_interval_histograms(trace, 40)
    np.testing.assert_allclose(histograms, np.reshape(expected, (-1, 37)), 1e-6)


def test_correlation_graph_follows_the_published_method():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 200, 3)) + 2 * rng.normal(size=(2, 200, 1)) * [1, 1, 0]
    first[20:60, 0] = np.nan
    activity = Activity(
        [Traces("a", ["AVAL", "AVAR", "RID"], first), Traces("b", ["AVAR", "AVAL", "M1"], second)],
        0.5,
    )
    neurons = ["AVAL", "AVAR", "RID", "M1"]
    first_pearson = pd.DataFrame(first).corr()
    second_pearson = pd.DataFrame(second).corr()
    correlations = activity.compute_correlations(neurons)
    assert correlations[0, 1] == pytest.approx((first_pearson[0][1] + second_pearson[0][1]) / 3)
    assert correlations[0, 2] == pytest.approx(first_pearson[0][2] / 2)
    assert np.isnan(correlations[2, 3])
    assert np.argwhere(activity.build_graph(neurons).neighbours).tolist() == [[0, 1], [1, 0]]


@given(st.integers(0, 10**6), st.floats(0, 0.9))
def test_scores_match_scikit_learn(seed, copy_probability):
    predictions = make_predictions(seed, copy_probability)
    result = classify.score(predictions, ATLAS)
    y_true = list(ATLAS.types.values())
    y_pred = list(predictions.values())
    measures = result.breakdown["measure"]
    assert result.score.mean == pytest.approx(accuracy_score(y_true, y_pred))
    assert measures["f1"]["mean"] == pytest.approx(f1_score(y_true, y_pred, average="macro"))
    counts = [list(row.values()) for row in result.breakdown["confusion"].values()]
    assert counts == confusion_matrix(y_true, y_pred, labels=TYPES).tolist()
    fold_accuracies = [
        np.mean([predictions[neuron] == ATLAS.types[neuron] for neuron in fold.test])
        for fold in ATLAS.folds.values()
    ]
    assert measures["accuracy"]["fold_sd"] == pytest.approx(np.std(fold_accuracies))


def test_intervals_and_comparisons_resample_classes():
    first = make_predictions(0)
    second = make_predictions(1, 0.4)
    y_true, y_first, y_second = (
        np.array(list(types.values())) for types in (ATLAS.types, first, second)
    )
    classes = np.array(list(ATLAS.classes.values()))
    rows_by_class = [np.flatnonzero(classes == name) for name in np.unique(classes)]
    draws = np.random.default_rng(0).integers(0, 117, (2000, 117))
    samples = [np.concatenate([rows_by_class[index] for index in draw]) for draw in draws]

    def compute_f1(y_pred, rows):
        is_true = y_true[rows, None] == np.array(TYPES)
        is_predicted = y_pred[rows, None] == np.array(TYPES)
        return np.mean(2 * (is_true & is_predicted).sum(0) / (is_true.sum(0) + is_predicted.sum(0)))

    def compute_interval(statistic):
        values = [statistic(rows) for rows in samples]
        return pytest.approx(tuple(np.percentile(values, [2.5, 97.5])))

    correct = (y_first == y_true).astype(float)
    assert classify.score(first, ATLAS).score.ci == compute_interval(
        lambda rows: correct[rows].mean()
    )
    gains = correct - (y_second == y_true)
    assert classify.compare(first, second).ci == compute_interval(lambda rows: gains[rows].mean())
    f1_comparison = classify.compare(first, second, measure="f1")
    assert f1_comparison.ci == compute_interval(
        lambda rows: compute_f1(y_first, rows) - compute_f1(y_second, rows)
    )
    paths = [write_predictions("a.csv", first), write_predictions("b.csv", second)]
    output = run_cli_json("classify", "compare", *paths, "--measure", "f1")
    assert output["mean"] == pytest.approx(f1_comparison.mean)
    assert output["a"]["score"]["mean"] == pytest.approx(f1_score(y_true, y_first, average="macro"))


def test_spreadsheet_export_scores_like_a_clean_table():
    predictions = make_predictions(0)
    spellings = {"sensory": " Sensory", "inter": "INTERNEURON", "motor": "motor neuron"}
    rows = [
        f"{ATLAS.types[neuron]};{neuron.lower().replace('vb2', 'VB02')};{spellings[neuron_type]}"
        for neuron, neuron_type in predictions.items()
    ]
    lines = ["\ufeffMy run", "", "Type;Name;Prediction", ";;", *rows[::-1], "x;CANL;?", ""]
    Path("spreadsheet.csv").write_text("\r\n".join(lines))
    assert classify.score("spreadsheet.csv").per_unit == classify.score(predictions).per_unit


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda text: text.replace("AVAL,", "AVA,"), "'AVA' is not a neuron"),
        (lambda text: text.replace("ADAL,motor", "ADAL,2"), "line 2: the type of ADAL is '2'"),
        (lambda text: text.replace("ADAL,motor", "ADAL,"), "the type of ADAL is ''"),
        (lambda text: text.replace("ADAL,motor\n", ""), "There is no type for ADAL"),
        (lambda text: text + "ADAL,inter\n", "two different types"),
        (lambda text: text.replace("type", "guess"), "no header row"),
        (lambda text: "neuron,type,Type\n", "2 columns named type"),
        (lambda text: "neuron,type\n", "There is no type for"),
        (lambda text: text + " " * (9 << 20), "over 8 MiB"),
    ],
)
def test_invalid_table_is_rejected(corrupt, expected_message):
    path = Path(write_predictions("types.csv", dict.fromkeys(ATLAS.neurons, "motor")))
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(WormbenchError, match=expected_message):
        classify.score(path)


def test_partial_result_needs_whole_folds_and_compares_only_on_the_same_folds():
    stratified = classify.load(split="stratified")
    predictions = make_predictions(0)
    fold_predictions = {neuron: predictions[neuron] for neuron in stratified.folds[1].test}
    with pytest.raises(WormbenchError, match="partial=True"):
        classify.score(fold_predictions, stratified)
    partial_result = classify.score(fold_predictions, stratified, partial=True)
    assert partial_result.partial
    assert list(partial_result.breakdown["fold"]) == ["1"]
    with pytest.raises(WormbenchError, match="different folds"):
        classify.compare(partial_result, classify.score(predictions, stratified))
    fold_predictions.popitem()
    with pytest.raises(WormbenchError, match="There is no type"):
        classify.score(fold_predictions, stratified, partial=True)


def test_predictions_for_another_split_are_rejected():
    folds = classify.load(split="stratified").folds
    predictions = {index: dict.fromkeys(fold.test, "motor") for index, fold in folds.items()}
    write_submission("types.csv", predictions)
    assert "--split" in run_cli_error("classify", "score", "types.csv")
    result = run_cli_json("classify", "score", "types.csv", "--split", "stratified")
    assert result["score"]["mean"] == 0.39
    with pytest.raises(WormbenchError, match="fold column"):
        classify.score(make_predictions(0), classify.load(split="holdouts"))


def test_results_compare_only_on_the_same_neurons():
    covered_result = classify.score(make_predictions(0), classify.load(neurons="connection"))
    assert sum(covered_result.weights.values()) == 173
    with pytest.raises(WormbenchError, match="different benchmarks"):
        classify.compare(covered_result, classify.score(make_predictions(0)))
    assert classify.load(neurons="spatial").identity == ATLAS.identity


def test_copied_types_are_suspect():
    assert classify.score(ATLAS.types).status == "suspect"


def test_record_with_edited_weights_is_rejected():
    record = classify.score(make_predictions(0)).to_dict()
    record["weights"]["AVA"] = 50
    Path("edited.json").write_text(json.dumps(record))
    with pytest.raises(WormbenchError, match="edited"):
        Result.load("edited.json")


def test_classifier_receives_no_test_type():
    model = f"{CLASSIFIERS}:NearestNeighbourClassifier"
    outputs = ("--out", "types.csv", "--report", "report.html")
    result = run_cli_json("classify", "run", model, "--features", "Degrees,spatial", *outputs)
    assert result["status"] == "checked"
    assert result["provenance"]["features"] == "spatial+degrees"
    x = np.hstack([ATLAS.get_feature("spatial"), ATLAS.get_feature("degrees")])
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    types = np.array(list(ATLAS.types.values()))
    correct_count = 0
    for fold in ATLAS.folds.values():
        is_test = np.isin(ATLAS.neurons, fold.test)
        nearest = np.linalg.norm(x[is_test, None] - x[~is_test], axis=2).argmin(axis=1)
        correct_count += (types[~is_test][nearest] == types[is_test]).sum()
    assert result["score"]["mean"] == pytest.approx(correct_count / 300)
    assert run_cli_json("classify", "score", "types.csv")["per_unit"] == result["per_unit"]
    assert "Confusion matrix" in Path("report.html").read_text()


def test_classifier_with_a_lookup_table_for_half_of_the_classes_is_suspect():
    leaked_classes = sorted(set(ATLAS.classes.values()))[::2]
    lookup_table = {
        neuron: neuron_type
        for neuron, neuron_type in ATLAS.types.items()
        if ATLAS.classes[neuron] in leaked_classes
    }
    model = f"{CLASSIFIERS}:LookupTableClassifier"
    partial_results = [
        classify.run(model, folds=folds, settings={"label_table": lookup_table})
        for folds in ([0], [1, 2, 3, 4])
    ]
    result = classify.merge(partial_results)
    assert result.score.mean < 0.9
    assert result.status == "suspect"
    assert "does not learn them" in result.notes[0]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([f"{CLASSIFIERS}:IntegerOutputClassifier"], "TYPES[code]"),
        ([f"{CLASSIFIERS}:LabelLoadingClassifier"], "holds the benchmark's test data"),
        (["majority", "--features", "colour"], "no feature 'colour'"),
        (["majority", "--features", "activity"], "classify data build --from"),
        (["majority", "--graph", "none"], "does not use a graph"),
        (["majority", "--data", "nowhere"], "no wormbench dataset in nowhere"),
    ],
)
def test_invalid_run_reports_its_cause(arguments, expected_message):
    assert expected_message in run_cli_error("classify", "run", *arguments, "--folds", 0)


def test_dataset_has_a_config_for_each_fold(activity_dataset_path):
    benchmark = classify.load(activity_dataset_path)
    fold = load_dataset(str(activity_dataset_path), "fold2")
    assert tuple(fold["test"]["neuron"]) == benchmark.folds[2].test
    assert len(fold["train"]) == 240
    is_test = np.isin(benchmark.neurons, benchmark.folds[2].test)
    for name in ("connection", "activity"):
        expected = benchmark.get_feature(name)[is_test]
        np.testing.assert_allclose(list(fold["test"][name]), expected, 1e-6)
    holdout = load_dataset(str(activity_dataset_path), "holdout0")
    assert holdout.num_rows == {"train": 192, "validation": 48, "test": 60}
    assert len(benchmark.restrict_to_covered("activity").neurons) == 159
    error = run_cli_error("classify", "data", "build", "--out", activity_dataset_path)
    assert "holds recordings" in error


def test_export_has_the_folds_and_a_valid_submission():
    run_cli("classify", "data", "export", "files")
    with np.load("files/features.npz") as arrays:
        assert tuple(arrays["neurons"][arrays["test"][3]]) == ATLAS.folds[3].test
    assert classify.score("files/example_types.csv").score.mean == pytest.approx(0.39)


def test_scoring_imports_no_heavy_library():
    code = "import sys, wormbench; wormbench.classify.score(sys.argv[1]); print(*sys.modules)"
    modules = set(run_python(code, write_predictions("types.csv", make_predictions(0))).split())
    assert "numpy" in modules
    assert not modules & {"torch", "sklearn", "pyarrow", "gradio", "h5py"}


def test_manual_shows_the_shipped_records():
    results = list(classify.references().values())
    assert {result.status for result in results} == {"checked"}
    page = (ROOT / "docs/classify-results.md").read_text("utf-8")
    for table in build_overview_tables(results):
        for row in table.rows:
            assert f"| {' | '.join(row)} |" in page


def test_reproduce_matches_the_shipped_records():
    output = run_cli("classify", "reproduce", "--model", "majority", "--out", "records").stdout
    assert "classify-stratified-connection" in output
    assert "62.44 ± 3.96" in output
    paths = list(Path("records").iterdir())
    assert len(paths) == 4
    for path in paths:
        reference = classify.references()[f"baseline/{path.stem}"]
        assert Result.load(path).per_unit == reference.per_unit
    assert "no svm" in run_cli_error("classify", "reproduce", "--model", "svm")


def test_format_1_dataset_result_and_entry_open():
    stored_directory = ROOT / "tests/stored/format1"
    benchmark = classify.load(stored_directory / "classify", neurons="activity")
    (entry,) = Leaderboard(stored_directory / "classify-board").read_entries()
    assert entry.result.benchmark == benchmark.identity
    assert entry.result == Result.load(stored_directory / "classify.json")
    rescored = classify.score(dict.fromkeys(benchmark.neurons, "motor"), benchmark)
    assert rescored.per_unit == entry.result.per_unit
