"""Test local runs: the model contract, probes, failures, resumption and merging."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import (
    MODELS,
    list_run_files,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
)

import wormbench
from wormbench import WormbenchError
from wormbench.worms.build.pipeline import build_benchmark
from wormbench.worms.variants import build_causal_variant


def run_model(name, benchmark, folds=(0,), **settings):
    return wormbench.run(f"{MODELS}:{name}", benchmark, folds=folds, settings=settings)


def test_each_fold_gets_a_new_model_and_only_its_training_animals(
    small_benchmark, small_dataset_path
):
    options = ("--graph", "shuffled:2", "--set", "seed=7", "--set", "label=a=b", "--out", "p.npz")
    result = run_cli_json(
        "run", f"{MODELS}:InputLoggingModel", "--data", small_dataset_path, *options
    )
    assert (
        result["per_unit"]
        == wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark).per_unit
    )
    assert (result["status"], result["partial"], result["provenance"]["seed"]) == (
        "checked",
        False,
        7,
    )
    assert result["provenance"]["graph"]["digest"] == small_benchmark.graph("shuffled:2").digest
    assert wormbench.score("p.npz", small_benchmark).per_unit == result["per_unit"]
    for fold in small_benchmark.folds:
        inputs = json.loads(list_run_files(f"fold{fold}/checkpoints/inputs.json")[0].read_text())
        training, validation = inputs["split"]
        assert (
            inputs["animals"]
            == [a.id for a in small_benchmark.split(fold)[0]]
            == sorted(training + validation)
        )
        assert (len(validation), inputs["seeds"], inputs["edges"]) == (2, [7, 7], 727)
        assert inputs["run_fields"] == [89, 4, "cpu", "shuffled:2", "a=b"]


def test_locally_defined_class_runs(small_benchmark):
    factor = 0.6

    class LocalModel:
        def fit(self, train):
            self.apply = lambda x: factor * x

        def predict(self, x, mask):
            return self.apply(x)

    for factor in (0.6, 0.7):
        result = wormbench.run(LocalModel, small_benchmark, folds=[1])
        expected = wormbench.score(
            make_scaled_predictions(small_benchmark, factor), small_benchmark
        ).per_unit
        assert result.partial and result.per_unit == {
            key: expected[key] for key in small_benchmark.folds[1]
        }
    assert (
        wormbench.run(LocalModel, small_benchmark, folds=[1], probes=False).status
        == "self-reported"
    )


@pytest.mark.parametrize(
    "name",
    [
        "LookaheadModel",
        "LookaheadNanTailModel",
        "SingleNeuronLookaheadModel",
        "MaskLookaheadModel",
        "CentredFilterModel",
        "GlobalZScoreModel",
        "MemoizingModel",
        "DiskMemoizingModel",
        "PeriodicLookaheadModel",
        "EarlyLookaheadModel",
    ],
)
def test_lookahead_is_detected(small_benchmark, name):
    with pytest.raises(
        WormbenchError, match=r"simulated-\d+, row \d+, neuron \w+.*looks ahead"
    ) as error:
        run_model(name, small_benchmark, folds=None)
    assert name != "SingleNeuronLookaheadModel" or "neuron AVAL" in str(error.value)


def test_rare_leak_is_still_detected_on_retry(small_benchmark):
    with pytest.raises(WormbenchError, match="looks ahead"):
        for _ in range(5):  # one run misses this leak about once in 200 times
            run_model("SparseLookaheadModel", small_benchmark, folds=None)
    for resume in (True, False, True):
        with pytest.raises(WormbenchError, match="looks ahead"):
            wormbench.run(f"{MODELS}:SparseLookaheadModel", small_benchmark, resume=resume)


@pytest.mark.parametrize("name", ["CumulativeSumModel", "StreamingCumulativeSumModel"])
def test_zero_sum_leak_is_detected_by_intervention(name):
    benchmark = build_benchmark("simulated", animals=5, frames=1600)
    result = run_model(name, benchmark)
    assert result.status == "suspect" and "by -0.020" in result.notes[0]
    assert run_model(name, build_causal_variant(benchmark)).status == "checked"


def test_recurrent_network_passes_only_if_unidirectional(small_benchmark):
    assert run_model("RecurrentModel", small_benchmark).status == "checked"
    with pytest.raises(WormbenchError, match="looks ahead"):
        run_model("RecurrentModel", small_benchmark, bidirectional=True)


@pytest.mark.parametrize(
    "enable_tf32",
    ["torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"],
)
def test_predictions_never_use_tf32(small_benchmark, enable_tf32):
    class TF32Model:
        def __init__(self):
            exec(f"import torch; {enable_tf32}")

        def fit(self, train):
            pass

        def predict(self, x, mask):
            import torch

            cudnn = torch.backends.cudnn
            backends = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
            assert [backend.fp32_precision for backend in backends] == ["ieee"] * 3
            assert not cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
            return x

    assert wormbench.run(TF32Model, small_benchmark, folds=[0], probes=False).per_unit


def test_half_precision_rounding_is_distinguished_from_an_equal_leak(small_benchmark):
    result = run_model("HalfPrecisionModel", small_benchmark)
    assert result.status == "checked" and any("half precision" in note for note in result.notes)
    with pytest.raises(WormbenchError, match="looks ahead"):
        run_model("HalfPrecisionModel", small_benchmark, leak=0.001)


def test_stochastic_predictions_are_reported_as_not_deterministic(small_benchmark):
    with pytest.raises(WormbenchError, match="not deterministic"):
        run_model("StochasticModel", small_benchmark)


def test_memorized_targets_pass_the_probes_but_are_suspect(small_benchmark):
    targets = {a.x[0].tobytes(): np.roll(a.x, -4, axis=0) for a in small_benchmark.animals}

    class MemorizedTargetsModel:
        def fit(self, train):
            pass

        def predict(self, x, mask):
            return targets.get(x[0].tobytes(), x)[: len(x)]

    assert wormbench.run(MemorizedTargetsModel, small_benchmark, folds=[0]).status == "suspect"


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("nan", "only NaN"),
        ("nan-later", "diverged.*from row 151"),
        ("infinity", "diverged"),
        ("exploding", "diverged"),
        ("transposed", "predict returned shape"),
        ("nothing", "predict returned NoneType"),
    ],
)
def test_invalid_output_fails_the_run(small_benchmark, kind, message):
    with pytest.raises(WormbenchError, match=message):
        run_model("InvalidOutputModel", small_benchmark, kind=kind)


def test_nan_during_warm_up_is_allowed(small_benchmark):
    assert run_model("InvalidOutputModel", small_benchmark, kind="nan-at-first").filled > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "persistence, ridge"),
        (["nope.py:Model"], "no file nope.py"),
        ([MODELS], "Name the class too"),
        ([f"{MODELS}:Nope"], "no class Nope"),
        (["no.such.module:Model"], "No module named"),
        (["pathlib:Path"], "no fit method"),
        (
            ["ridge", "--set", "lag=3"],
            "no setting 'lag'. Its settings are: lags, penalty, apart, behaviour, seed, device",
        ),
        (["ridge", "--set", "lags=few"], "takes a value like 5"),
        (["ridge", "--set", "lags"], "KEY=VALUE"),
        (["ridge", "--set", "seed=-1"], "seed must be"),
        (["ridge", "--set", "device=gpu"], "device must be"),
        (["ridge", "--folds", "9"], "no fold 9"),
        (["ridge", "--folds", "a"], "integers such as 0,1"),
        (["ridge", "--graph", "brain"], "neither a graph nor a file"),
        (["ridge", "--jobs", "0"], "above zero"),
        (["ridge", "--out", "."], "Cannot write"),
        (["persistence", "--graph", "none"], "does not use a graph"),
    ],
)
def test_invalid_arguments_are_explained(small_dataset_path, arguments, message):
    assert message in run_cli_error("run", *arguments, "--data", small_dataset_path)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise", r"fit raised ZeroDivisionError: test failure  \[31m \(models.py, line \d+\)"),
        ("exit", "fit raised SystemExit"),
        ("crash", r"crashed \(exit status 7\)"),
        ("hang", "stopped after 5 s"),
    ],
)
def test_failure_keeps_finished_folds_and_the_log(small_dataset_path, failure, message):
    command = (
        "run",
        f"{MODELS}:FailingModel",
        "--set",
        f"failure={failure}",
        "--folds",
        "0,1",
        "--jobs",
        1,
    )
    command += ("--time-limit", 5, "--data", small_dataset_path)
    error = run_cli_error(*command)
    assert re.search(f"FailingModel, fold 1: .*{message}", error)
    assert f"about to {failure}" in Path(error.split("Log: ")[1].splitlines()[0]).read_text()
    Path("disable-failure").touch()
    assert "Reusing 1 finished" in run_cli(*command, "--resume").stderr


def test_work_is_reused_only_when_nothing_changed(small_benchmark, capsys):
    def is_reused(benchmark=small_benchmark, **options):
        wormbench.run("ridge", benchmark, folds=[0], **options)
        return "Reusing" in capsys.readouterr().err

    first = small_benchmark.animals[0]
    changed = replace(
        small_benchmark, animals=(replace(first, x=first.x * 2), *small_benchmark.animals[1:])
    )
    assert [is_reused(), is_reused(), is_reused(fresh=True)] == [False, True, False]
    assert not is_reused(changed) and not is_reused(graph="none") and not is_reused(probes=False)
    assert not is_reused(settings={"lags": 2}) and not is_reused(settings={"seed": 1})
    for edges in ("AVAL,AVAR", "AVAL,RID"):
        Path("edges.csv").write_text(f"pre,post\n{edges}\n")
        assert not is_reused(graph="edges.csv")


@pytest.mark.parametrize(("model", "settings"), [("ridge", {}), ("gnn", {"epochs": 1})])
def test_weights_do_not_depend_on_test_animals(small_benchmark, model, settings):
    reversed_animals = tuple(
        replace(a, x=a.x[::-1].copy()) if a.fold == 0 else a for a in small_benchmark.animals
    )
    for benchmark in (small_benchmark, replace(small_benchmark, animals=reversed_animals)):
        wormbench.run(model, benchmark, folds=[0], settings=settings, probes=False)
    first, second = list_run_files("fold0/state.safetensors")
    assert first.read_bytes() == second.read_bytes()


def test_merged_folds_equal_one_run_and_conflicting_folds_are_rejected(small_dataset_path):
    def run_folds(name, folds, *options):
        run_cli(
            "run",
            "ridge",
            "--data",
            small_dataset_path,
            "--folds",
            folds,
            "--result",
            name,
            *options,
        )
        return name

    first = run_folds("a.json", "0,3")
    second = run_folds("b.json", "1,2,4")
    merged = run_cli_json("merge", second, first)
    complete = run_cli_json("run", "ridge", "--data", small_dataset_path)
    for key in ("per_unit", "score", "filled", "status", "partial"):
        assert merged[key] == complete[key]
    assert merged["breakdown"]["neuron"]["AVAL"] == pytest.approx(
        complete["breakdown"]["neuron"]["AVAL"]
    )
    assert "do not cover" in run_cli_error("merge", first)
    assert "more than once" in run_cli_error("merge", first, first, second)
    run_cli(
        "data", "build", "--from", "simulated", "--animals", 10, "--frames", 100, "--out", "other"
    )
    conflicting_options = {
        "settings": ("--set", "lags=2"),
        "seed": ("--set", "seed=2"),
        "graph": ("--graph", "none"),
        "status": ("--no-probes",),
        "data": ("--data", "other"),
    }
    for field_name, options in conflicting_options.items():
        assert f"differ in their {field_name}" in run_cli_error(
            "merge", first, run_folds("c.json", "1", *options)
        )
