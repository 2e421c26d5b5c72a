"""The trace explorer of a result page."""

import numpy as np
import pytest
from helpers.support import make_scaled_predictions
from playwright.sync_api import expect

from .actions import get_chart_data, save_arrays, score_file

pytestmark = pytest.mark.xdist_group("space")


def select_trace(page, animal_id, neuron):
    page.locator("[name=Animal]").select_option(animal_id)
    page.locator("[name=Neuron]").select_option(neuron)
    expect(page.locator("#traces figcaption")).to_contain_text(f"{neuron} in {animal_id}")


def get_series(page):
    traces = get_chart_data(page, "#explorer")
    return {trace["name"]: np.array(trace["y"], float) for trace in traces}


@pytest.mark.parametrize(("task", "lag"), [("forecast", 4), ("infer", 0)])
def test_filled_values_are_not_labelled_as_the_visitors(page, url, small_benchmark, task, lag):
    animal = small_benchmark.animals[1]
    column = np.flatnonzero(animal.mask.all(axis=0))[-1]
    predictions = make_scaled_predictions(small_benchmark)
    predictions[animal.id][20:50] = np.nan
    page.goto(f"{url}?task={task}")
    score_file(page, save_arrays("gaps.npz", predictions))
    select_trace(page, animal.id, small_benchmark.neurons[column])
    page.reload()
    series = get_series(page)
    x = animal.x[:, column]
    frame_count = len(x) - lag
    np.testing.assert_allclose(series["truth"][lag:], x[lag:], atol=1e-3)
    expected = predictions[animal.id][:frame_count, column]
    np.testing.assert_allclose(series["yours"][lag:], expected, atol=1e-3)
    filled = np.where(np.isnan(expected), x[:frame_count] if lag else 0, np.nan)
    np.testing.assert_allclose(series["filled in for NaN"][lag:], filled, atol=1e-3)


def test_the_selection_and_the_frame_range_are_kept(page, url, small_benchmark):
    page.goto(url)
    score_file(page, save_arrays("mine.npz", make_scaled_predictions(small_benchmark)))
    column = small_benchmark.neurons.index("AVAR")
    animal = next(animal for animal in small_benchmark.animals if animal.mask[:, column].any())
    select_trace(
        page, animal.id, small_benchmark.neurons[np.flatnonzero(animal.mask.any(axis=0))[0]]
    )
    get_series(page)
    chart = page.locator("#traces .chart")
    chart.evaluate("chart => Plotly.relayout(chart, {'xaxis.range': [120, 180]})")
    page.locator("[name=Neuron]").press_sequentially("AVAR", delay=150)
    expect(page.locator("#traces figcaption")).to_contain_text(f"AVAR in {animal.id}")
    assert list(get_series(page)) == ["truth", "yours"]
    assert chart.evaluate("chart => chart.layout.xaxis.range") == [120, 180]

    other = next(other for other in small_benchmark.animals if not other.mask.any(axis=0).all())
    absent_neuron = small_benchmark.neurons[np.flatnonzero(~other.mask.any(axis=0))[0]]
    page.locator("[name=Neuron]").select_option(absent_neuron)
    page.locator("[name=Animal]").select_option(other.id)
    expect(page.locator("#traces")).to_contain_text(f"{other.id} has no scored {absent_neuron}")
    expect(page.locator("[name=Neuron]")).to_have_value(absent_neuron)
    assert not chart.count()


def test_a_network_failure_and_expiry_are_reported(page, url, small_benchmark):
    page.clock.install()
    page.goto(url)
    score_file(page, save_arrays("mine.npz", make_scaled_predictions(small_benchmark)))
    page.context.set_offline(True)
    page.locator("[name=Animal]").select_option(small_benchmark.animals[1].id)
    expect(page.locator("#explorer")).to_contain_text("could not be reached")
    assert not page.locator("#explorer .chart").count()
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#traces")).to_contain_text(small_benchmark.animals[1].id)
    page.clock.fast_forward("02:00:01")
    expect(page.locator("#outcome")).to_have_text("This result has expired. Upload the file again.")
