"""Forecast scores, the accepted submission formats, and the errors for invalid files."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers.support import (
    compute_oracle_r2,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wormbench
from wormbench import Animal, Benchmark, Result, WormbenchError


def test_r2_is_pooled_within_an_animal_and_then_averaged():
    def make_animal(name, targets):
        x = np.array([[0, 0], *targets], np.float32)
        return Animal(name, x, np.ones_like(x, bool), fold=0)

    # In a, neuron 1 has SST 2 and SSE 2, and neuron 2 has SST 200 and SSE 0: pooled 1 − 2/202,
    # where the mean over neurons would be 0.5. In b, SST is 2 + 2 and SSE is 1 + 1.
    animals = (make_animal("a", [[4, -10], [6, 10]]), make_animal("b", [[1, 1], [3, 3]]))
    forecasts = {"a": [[5, -10], [5, 10], [0, 0]], "b": [[2, 1], [3, 4], [0, 0]]}
    result = wormbench.score(forecasts, Benchmark(animals, ("AVAL", "AVAR"), 1, "example"))
    assert result.per_unit == pytest.approx({"a": 1 - 2 / 202, "b": 0.5})
    assert result.score.mean == pytest.approx((1 - 2 / 202 + 0.5) / 2)
    assert result.breakdown["animal"]["b"]["skill"] == pytest.approx(1 - 2 / 10)
    assert result.breakdown["neuron"]["AVAL"]["r2"] == pytest.approx((0 + 0.5) / 2)


@given(st.integers(0, 2**32), st.integers(1, 6), st.floats(0, 0.4))
def test_scores_match_scikit_learn(seed, horizon, gap_fraction):
    rng = np.random.default_rng(seed)
    mask = rng.random((80, 3)) >= gap_fraction
    x = ((rng.normal(size=mask.shape) + rng.normal(0, 50, 3)) * mask).astype(np.float32)
    forecast = np.where(rng.random(x.shape) < 0.1, np.nan, x + rng.normal(size=x.shape))
    animal = Animal("a", x, mask, fold=0)
    expected = compute_oracle_r2(forecast, x, mask, horizon)
    filled_count = (np.isnan(forecast[:-horizon]) & animal.scored(horizon)).sum()
    forecast[:-horizon][~animal.scored(horizon)] = forecast[-horizon:] = np.inf  # never scored
    result = wormbench.score({"a": forecast}, Benchmark((animal,), tuple("ABC"), horizon, "random"))
    assert result.score.mean == pytest.approx(expected, abs=1e-10)
    assert result.filled == filled_count


FORMAT_CONVERTERS = {
    "float64": lambda key, array: (key, array.astype(np.float64)),
    "float16": lambda key, array: (key, array.astype(np.float16)),
    "long double": lambda key, array: (key, array.astype(np.longdouble)),
    "big-endian": lambda key, array: (key, array.astype(">f4")),
    "Fortran order": lambda key, array: (key, np.asfortranarray(array)),
    "upper case": lambda key, array: (key.upper(), array),
    "lower case": lambda key, array: (key.lower(), array),
    "short": lambda key, array: (key[4:17] if key.startswith("sub-") else key, array),
    "without sub-": lambda key, array: (key.removeprefix("sub-"), array),
    "prefixed": lambda key, array: (f"X/{key}", array),
}


@pytest.mark.parametrize("format_name", FORMAT_CONVERTERS)
def test_score_is_independent_of_the_saved_format(worm_benchmark, format_name):
    forecasts = {
        animal.id: (0.7 * animal.x).astype(np.float16).astype(np.float32)
        for animal in worm_benchmark.split(4)[1]
    }
    for forecast in forecasts.values():
        forecast[:3] = np.nan
    convert = FORMAT_CONVERTERS[format_name]
    save = np.savez_compressed if format_name in ("float16", "short") else np.savez
    save("s.npz", **dict(convert(*item) for item in reversed(forecasts.items())))
    expected = wormbench.score(forecasts, worm_benchmark, partial=True).per_unit
    assert wormbench.score("s.npz", worm_benchmark, partial=True).per_unit == expected


def test_exported_benchmark_file_scores_as_persistence(small_dataset_path):
    run_cli("data", "export", ".", "--data", small_dataset_path)
    result = run_cli_json("score", "benchmark.npz", "--data", small_dataset_path)
    assert result["breakdown"]["overall"]["all"]["skill"] == 0


def make_transforming_writer(transform):
    def write(path, forecasts):
        np.savez(path, **{key: transform(array) for key, array in forecasts.items()})

    return write


def write_truncated_archive(path, forecasts):
    np.savez(path, **forecasts)
    path.write_bytes(path.read_bytes()[:-5000])


def write_archive_with_flipped_bit(path, forecasts):
    np.savez(path, **forecasts)
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)


WRITERS_BY_ERROR = {
    "transposed: save array.T": make_transforming_writer(np.transpose),
    "4 rows short": make_transforming_writer(lambda array: array[:-4]),
    "extra axis": make_transforming_writer(lambda array: array[None]),
    "one column per neuron": make_transforming_writer(lambda array: array[:, :80]),
    "infinite": make_transforming_writer(lambda array: array + np.inf),
    "overflowing": make_transforming_writer(lambda array: array.astype(float) * 1e200),
    "object array": make_transforming_writer(lambda array: array.astype(object)),
    "complex64 values": make_transforming_writer(lambda array: array * 1j),
    "np.savez(path, **arrays)": lambda path, forecasts: np.savez(path, forecasts),
    "1 of 10 animals are missing: simulated-01": lambda path, forecasts: np.savez(
        path, **dict([*forecasts.items()][1:])
    ),
    "Unknown animals: extra": lambda path, forecasts: np.savez(
        path, **forecasts, extra=np.zeros(3)
    ),
    "given twice": lambda path, forecasts: np.savez(
        path, **forecasts, **{"X/simulated-01": forecasts["simulated-01"]}
    ),
    "is empty": lambda path, forecasts: np.savez(path),
    "not an .npz": lambda path, forecasts: path.write_text("animal,value\n"),
    "cut off": write_truncated_archive,
    "damaged": write_archive_with_flipped_bit,
    "There is no file": lambda path, forecasts: None,
}


@pytest.mark.parametrize("expected_message", WRITERS_BY_ERROR)
def test_invalid_file_gets_the_same_error_from_api_and_cli(
    small_benchmark, small_dataset_path, expected_message
):
    write = WRITERS_BY_ERROR[expected_message]
    write(Path("invalid.npz"), make_scaled_predictions(small_benchmark))
    with pytest.raises(WormbenchError) as error:
        wormbench.score("invalid.npz", small_benchmark)
    assert expected_message in str(error.value)
    assert "pickle" not in str(error.value)
    stderr = run_cli_error("score", "invalid.npz", "--data", small_dataset_path)
    cli_message = str(error.value).replace("`partial=True`", "--partial")
    assert stderr == f"Error: {cli_message}\n"


@pytest.mark.parametrize("has_accurate_header", [True, False])
def test_zip_bomb_is_rejected_without_decompression(small_benchmark, has_accurate_header):
    forecasts = make_scaled_predictions(small_benchmark)
    first_forecast = forecasts.pop("simulated-01")
    np.savez_compressed("bomb.npz", **forecasts)
    with (
        zipfile.ZipFile("bomb.npz", "a", zipfile.ZIP_DEFLATED) as file,
        file.open("simulated-01.npy", "w") as member,
    ):
        if has_accurate_header:
            np.save(member, np.zeros((300_000, 89), np.float32))
        else:
            np.save(member, first_forecast)
            member.write(bytes(100_000_000))
    tracemalloc.start()
    with pytest.raises(WormbenchError, match=r"shape|damaged"):
        wormbench.score("bomb.npz", small_benchmark)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10_000_000


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_corrupted_file_is_rejected_or_scores_the_same(data):
    x = np.arange(12, dtype=np.float32).reshape(6, 2) ** 2
    benchmark = Benchmark((Animal("a", x, np.ones_like(x, bool), 0),), ("A", "B"), 1, "tiny")
    stream = io.BytesIO()
    data.draw(st.sampled_from([np.savez, np.savez_compressed]))(stream, a=x)
    content = bytearray(stream.getvalue())
    for _ in range(3):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    Path("s.npz").write_bytes(content)
    try:
        result = wormbench.score("s.npz", benchmark)
    except WormbenchError:
        return
    assert result.score == wormbench.score({"a": x}, benchmark).score


def test_partial_score_requires_complete_folds_and_is_labelled(small_benchmark, small_dataset_path):
    forecasts = {
        animal_id: forecast
        for animal_id, forecast in make_scaled_predictions(small_benchmark).items()
        if animal_id in small_benchmark.folds[2]
    }
    np.savez("fold.npz", **forecasts)
    command = ("score", "fold.npz", "--data", small_dataset_path)
    assert "--partial" in run_cli_error(*command)
    assert "PARTIAL 2 of 10" in run_cli(*command, "--partial").stdout
    forecasts.popitem()
    with pytest.raises(WormbenchError, match="Fold 2 is missing"):
        wormbench.score(forecasts, small_benchmark, partial=True)


def smooth_traces(x):
    return (np.roll(x, 1, axis=0) + x + np.roll(x, -1, axis=0)) / 3


def copy_targets_of_one_neuron(x):
    return np.where(np.arange(89) == 12, np.roll(x, -4, axis=0), 0.7 * x)


@pytest.mark.parametrize(
    ("predict", "expected_status", "expected_note"),
    [
        (lambda x: 0.7 * x, "self-reported", None),
        (np.zeros_like, "self-reported", None),
        (lambda x: np.roll(0.7 * x, 4, axis=0), "self-reported", "shifted by the horizon"),
        (lambda x: np.roll(0.7 * x, -1, axis=0), "suspect", "shifted early"),
        (lambda x: np.roll(x, -4, axis=0), "suspect", "copy their targets"),
        (lambda x: 0.3 * np.roll(x, -4, axis=0) + 0.4 * x, "suspect", "copy their targets"),
        (lambda x: smooth_traces(np.roll(x, -4, axis=0)), "suspect", "early or smoothed"),
        (copy_targets_of_one_neuron, "suspect", "copy their targets"),
    ],
)
def test_delayed_forecast_gets_a_note_and_copies_are_suspect(
    worm_benchmark, predict, expected_status, expected_note
):
    forecasts = {animal.id: predict(animal.x) for animal in worm_benchmark.animals}
    result = wormbench.score(forecasts, worm_benchmark)
    assert result.status == expected_status
    if expected_note:
        assert expected_note in result.notes[0]
    else:
        assert result.notes == []


def test_copy_of_one_animal_is_suspect(worm_benchmark):
    animal = worm_benchmark.animals[0]
    forecasts = make_scaled_predictions(worm_benchmark) | {animal.id: np.roll(animal.x, -4, 0)}
    assert wormbench.score(forecasts, worm_benchmark).status == "suspect"


def test_nearly_identical_submissions_are_tied(small_benchmark, small_dataset_path):
    rng = np.random.default_rng(0)
    forecasts = make_scaled_predictions(small_benchmark)
    noisy_forecasts = {
        animal_id: forecast + 1e-3 * rng.normal(size=forecast.shape)
        for animal_id, forecast in forecasts.items()
    }
    np.savez("a.npz", **forecasts)
    np.savez("b.npz", **noisy_forecasts)
    data_option = ("--data", small_dataset_path)
    assert "a is tied with b" in run_cli("compare", "a.npz", "b.npz", *data_option).stdout
    run_cli("score", "a.npz", *data_option, "--result", "a.json")
    self_comparison = run_cli_json("compare", "a.npz", "a.json", *data_option)
    assert self_comparison["mean"] == 0
    assert self_comparison["ci"] == [0, 0]
    assert "different benchmarks" in run_cli_error("compare", "a.json", "published/gnn_none")
    assert "published/gnn_geometry" in run_cli_error("compare", "a.json", "geometry")


def test_output_cannot_overwrite_the_submission(small_benchmark, small_dataset_path):
    np.savez("a.npz", **make_scaled_predictions(small_benchmark))
    assert "Choose another" in run_cli_error(
        "score", "a.npz", "--data", small_dataset_path, "--report", "a.npz"
    )
    assert wormbench.score("a.npz", small_benchmark).status == "self-reported"


def test_result_file_round_trips_and_edits_are_rejected(small_benchmark):
    result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    result.save("r.json")
    assert Result.load("r.json") == result
    edits_by_error = {
        "Upgrade wormbench": {"format": 2},
        "was edited": {"score": {"mean": 0.9, "ci": [0.8, 1]}},
        "status": {"status": "gold"},
        "no finite": {"per_unit": {}},
    }
    for expected_message, edit in edits_by_error.items():
        Path("r.json").write_text(json.dumps(result.to_dict() | edit))
        with pytest.raises(WormbenchError, match=expected_message):
            Result.load("r.json")
