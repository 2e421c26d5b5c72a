"""Bootstrap intervals and verdicts, checked against SciPy."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from wormbench.core.stats import bootstrap_mean, compare_paired, compute_expansion_factor
from wormbench.report import tables

UNIT_SCORES = st.dictionaries(st.text(min_size=1), st.floats(-2, 1), min_size=6, max_size=30)


def test_bootstrap_interval_matches_scipy():
    values = np.random.default_rng(1).normal(size=40)
    score = bootstrap_mean({str(index): value for index, value in enumerate(values)}, 20_000, 0.9)
    expected = scipy.stats.bootstrap(
        (values,), np.mean, n_resamples=20_000, confidence_level=0.9, method="percentile", rng=2
    )
    assert score.ci == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


@given(UNIT_SCORES)
def test_bootstrap_is_independent_of_unit_order(values):
    assert bootstrap_mean(values) == bootstrap_mean(dict(reversed(values.items())))


@given(UNIT_SCORES)
def test_self_comparison_is_exactly_zero(values):
    comparison = compare_paired(values, dict(reversed(values.items())))
    assert (comparison.mean, comparison.ci, comparison.wins) == (0, (0, 0), 0)
    assert comparison.verdict == "tied"


@given(UNIT_SCORES, st.floats(0.001, 1))
def test_swapping_arguments_flips_the_verdict(values, gain):
    higher = {unit: value + gain for unit, value in values.items()}
    assert compare_paired(higher, values).verdict == "better"
    assert compare_paired(values, higher).verdict == "worse"
    assert compare_paired(higher, values).wins == len(values)


def test_single_unit_or_rounding_error_is_not_significant():
    assert compare_paired({"a": 0.9}, {"a": 0.1}).verdict == "too few"
    values = dict.fromkeys("abcdef", 0.5)
    assert compare_paired(dict.fromkeys(values, 0.5 + 1e-9), values).verdict == "tied"


@pytest.mark.parametrize("unit_count", [6, 12, 29])
def test_false_positive_rate_is_nominal_with_few_units(unit_count):
    samples = np.random.default_rng(0).normal(size=(1000, unit_count))
    zero = dict.fromkeys(range(unit_count), 0)
    is_significant = np.array(
        [compare_paired(dict(enumerate(sample)), zero).verdict != "tied" for sample in samples]
    )
    assert 0.025 < is_significant.mean() < 0.07
    expected = scipy.stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05
    assert np.mean(is_significant == expected) > 0.97


@given(st.integers(4, 29), st.floats(0.5, 0.95))
def test_expansion_factor_matches_students_t(unit_count, confidence):
    quantile = (1 + confidence) / 2
    ratio = scipy.stats.t.ppf(quantile, unit_count - 1) / scipy.stats.norm.ppf(quantile)
    assert compute_expansion_factor(unit_count, confidence) == pytest.approx(
        ratio * (1 - 1 / unit_count) ** -0.5, rel=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"per_unit": {}}, "`per_unit` must have at least one score"),
        ({"per_unit": {"a": 1, "b": np.nan}}, "got nan for 'b'"),
        ({"resamples": 0}, "`resamples` must be >= 1; got 0"),
        ({"confidence": 95}, "`confidence` must be > 0 and < 1; got 95"),
    ],
)
def test_bootstrap_error_names_the_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        bootstrap_mean(**{"per_unit": {"a": 1}} | arguments)


def test_tie_whose_interval_excludes_zero_is_explained():
    gains = dict(enumerate([0.9, 0.7, 0.5, 0.3, 0.1, -0.1, -0.2, 0.2]))
    comparison = compare_paired(gains, dict.fromkeys(gains, 0))
    assert comparison.ci[0] > 0 and comparison.verdict == "tied"
    assert tables.format_comparison_cells(comparison)[-1] == "tied (too few)"
    assert "too few animals" in tables.format_verdict("A", "B", comparison, "forecast")
