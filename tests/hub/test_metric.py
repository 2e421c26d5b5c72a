"""Test the masked R² `evaluate` metric against `wormbench.score`."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import evaluate
import numpy as np
import pytest
import torch
from helpers.support import ROOT, make_scaled_predictions, run_python
from hypothesis import given
from hypothesis import strategies as st

import wormbench


def load_metric(**options):
    return evaluate.load(wormbench.metric_path(), **options)


def make_batch(benchmark, rows=slice(None)):
    animals = benchmark.animals
    return {
        "predictions": np.array([0.7 * a.x[:-4][rows] for a in animals]),
        "references": np.array([a.x[4:][rows] for a in animals]),
        "mask": np.array([a.scored(4)[rows] for a in animals]),
        "animal": [a.id for a in animals],
    }


@given(st.lists(st.integers(0, 296), max_size=6))
def test_any_batching_equals_one_shot_scoring(small_benchmark, cut_points):
    metric = load_metric()
    boundaries = [0, *sorted(cut_points), 296]
    for start, stop in pairwise(boundaries):
        metric.add_batch(**make_batch(small_benchmark, slice(start, stop)))
    result = metric.compute()
    expected = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    assert result["per_animal"] == pytest.approx(expected.per_unit, abs=1e-10)
    interval = (result["r2"], result["ci_low"], result["ci_high"])
    assert interval == pytest.approx((expected.score.mean, *expected.score.ci), abs=1e-10)


def test_large_offsets_lose_no_precision():
    rng = np.random.default_rng(0)
    y, noise = rng.normal(size=(2, 40, 16, 3))
    inputs = {"mask": np.ones_like(y), "animal": ["a"] * 40}
    offset_r2 = load_metric().compute(predictions=y + noise + 1e6, references=y + 1e6, **inputs)[
        "r2"
    ]
    assert offset_r2 == pytest.approx(
        1 - (noise**2).sum() / ((y - y.mean((0, 1))) ** 2).sum(), abs=1e-9
    )


def test_accepts_tensors_lists_and_uneven_lengths(small_benchmark):
    arrays = make_batch(small_benchmark)
    rounded = torch.tensor(arrays["predictions"]).bfloat16()
    expected = load_metric().compute(**arrays | {"predictions": rounded.float().numpy()})["r2"]
    result = load_metric().compute(
        predictions=rounded.requires_grad_(),
        references=list(torch.tensor(arrays["references"])),
        mask=torch.tensor(arrays["mask"]).float(),
        animal=torch.arange(10),
    )
    assert result["r2"] == pytest.approx(expected, abs=1e-12)
    uneven_windows = {
        key: [values[0][:100], values[0][100:]] for key, values in arrays.items() if key != "animal"
    }
    unsplit_r2 = load_metric().compute(**arrays)["per_animal"]["simulated-01"]
    assert load_metric().compute(**uneven_windows, animal=["a", "a"])["r2"] == pytest.approx(
        unsplit_r2, abs=1e-12
    )


def test_state_does_not_grow_with_window_length(tmp_path):
    def measure_cache_size(frame_count):
        metric = load_metric(cache_dir=str(tmp_path / str(frame_count)))
        y = np.random.default_rng(0).normal(size=(2, frame_count, 5))
        for _ in range(1000):
            metric.add_batch(predictions=y / 2, references=y, mask=y > -9, animal=["a", "b"])
        metric.writer.finalize()
        return Path(metric.cache_file_name).stat().st_size

    assert measure_cache_size(8) == measure_cache_size(800)


def test_nan_raises_only_where_mask_is_true(small_benchmark):
    arrays = make_batch(small_benchmark)
    expected = load_metric().compute(**arrays)
    arrays["predictions"][~arrays["mask"]] = np.nan
    arrays["references"][~arrays["mask"]] = np.inf
    assert load_metric().compute(**arrays) == expected
    arrays["predictions"][3, 7] = np.nan
    with pytest.raises(ValueError, match="simulated-04 has NaN"):
        load_metric().add_batch(**arrays)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda batch: {"mask": None}, r"missing: \['mask'\]"),
        (lambda batch: {"mask": batch["mask"] * 0.5}, "only true and false"),
        (lambda batch: {"mask": batch["mask"][:, 1:]}, "share one shape"),
        (lambda batch: {"animal": batch["animal"][1:]}, "animal ids"),
        (lambda batch: {"references": np.full(batch["mask"].shape, 0.1)}, "undefined"),
        (lambda batch: {"baseline": {"simulated-01": 0.5}}, "no score for 'simulated-02'"),
        (lambda batch: dict.fromkeys(batch), "nothing to score"),
    ],
)
def test_bad_input_names_its_cause(small_benchmark, corrupt, message):
    with pytest.raises(ValueError, match=message):
        load_metric().compute(**make_batch(small_benchmark) | corrupt(make_batch(small_benchmark)))


def test_combine_forwards_options_and_pairs_baseline_by_id(small_benchmark):
    baseline_result = wormbench.score(
        make_scaled_predictions(small_benchmark, 1.0), small_benchmark
    )
    options = {
        "baseline": dict(reversed(baseline_result.per_unit.items())),
        "resamples": 300,
        "confidence": 0.8,
    }
    single_result = load_metric().compute(**make_batch(small_benchmark), **options)
    combined = evaluate.combine({"one": load_metric(), "two": load_metric()})
    combined.add_batch(**make_batch(small_benchmark, slice(100)))
    for i, name in enumerate(make_batch(small_benchmark)["animal"]):
        remainder = make_batch(small_benchmark, slice(100, None))
        combined.add(
            remainder["predictions"][i],
            remainder["references"][i],
            mask=remainder["mask"][i],
            animal=name,
        )
    combined_result = combined.compute(**options)
    for key in ("r2", "ci_low", "difference", "difference_ci_high", "wins"):
        assert (
            combined_result[f"one_{key}"]
            == combined_result[f"two_{key}"]
            == pytest.approx(single_result[key], abs=1e-10)
        )
    default = load_metric().compute(
        **make_batch(small_benchmark), baseline=baseline_result.per_unit
    )
    expected = wormbench.compare(
        make_scaled_predictions(small_benchmark), baseline_result, small_benchmark
    )
    assert (default["difference_ci_low"], default["difference_ci_high"]) == pytest.approx(
        expected.ci
    )
    assert default["ci_low"] < single_result["ci_low"]


WORKER_SCRIPT = """
import evaluate, json, numpy as np, sys, wormbench
rank, data = int(sys.argv[1]), dict(np.load("batch.npz"))
metric = evaluate.load(wormbench.metric_path(), num_process=2, process_id=rank, cache_dir="shared")
results = []
for split in (100, 296, 0, 200, 150):  # at 296 and 0, one process has no samples
    rows = slice(split, None) if rank else slice(split)
    if data["mask"][:, rows].size:
        metric.add_batch(**{k: v if k == "animal" else v[:, rows] for k, v in data.items()})
    results.append(metric.compute())
print(json.dumps(results))
"""


def test_two_processes_match_one_shot_scoring_in_every_round(small_benchmark):
    np.savez("batch.npz", **make_batch(small_benchmark))
    processes = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, rank], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    main_results, worker_results = (
        json.loads(process.communicate(timeout=200)[0]) for process in processes
    )
    expected = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark).score.mean
    assert [result["r2"] for result in main_results] == pytest.approx([expected] * 5, abs=1e-10)
    assert worker_results == [None] * 5


def test_loads_without_network_or_cache(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_EVALUATE_OFFLINE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    code = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(1))
import evaluate
y = [[[0.0], [2.0]]]
print(evaluate.load("metric/masked_r2").compute(
    predictions=[[[1.0], [2.0]]], references=y, mask=[[[1], [1]]], animal=["a"])["r2"])
"""
    assert float(run_python(code, cwd=ROOT)) == 0.5
