"""Test the `pretrained` declaration and the Chronos example."""

import runpy

import numpy as np
import pytest
from helpers.support import ROOT

import wormbench
from wormbench.runner.worker.stepper import Stepper


@pytest.mark.parametrize(
    ("declared", "expected"),
    [("lab/model", "lab/model"), (True, "unnamed weights"), (False, None)],
)
def test_pretrained_attribute_is_recorded_in_provenance(small_benchmark, declared, expected):
    class Model:
        pretrained = declared

        def fit(self, train):
            pass

        def step(self, x, mask):
            return x

    assert (
        wormbench.run(Model, small_benchmark, folds=[0], probes=False).provenance.pretrained
        == expected
    )


def test_chronos_example_matches_pipeline_forecast(small_benchmark):
    """Use a local directory with the model's Hub id, which holds small random weights."""
    import torch
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    model = runpy.run_path(ROOT / "examples/pretrained.py")["ChronosBolt"](context=16)
    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    config.chronos_config = {"context_length": 512, "prediction_length": 8, "quantiles": [0.1, 0.9]}
    config.chronos_config |= {"input_patch_size": 16, "input_patch_stride": 16}
    torch.manual_seed(0)
    ChronosBoltModelForForecasting(config).save_pretrained(model.pretrained)

    model.fit(wormbench.TrainingSet([], small_benchmark.neurons, 4, small_benchmark.graph("none")))
    stepper = Stepper(model)
    stepper.reset()
    x = np.stack([animal.x[:10] for animal in small_benchmark.animals[:2]], axis=1)
    mask = np.random.default_rng(0).random(x.shape) < 0.8
    mask[0] = False
    mask[-1, 1, 5] = True
    forecasts = np.array([stepper.step(*frame) for frame in zip(x * mask, mask, strict=True)])

    trace = torch.tensor(np.where(mask, x, np.nan)[:, 1, 5])
    expected = model.pipeline.predict(torch.cat([torch.full([6], np.nan), trace]), 4)[0, :, 3]
    assert forecasts[-1, 1, 5] == pytest.approx(expected.mean().item(), abs=1e-4)
    assert np.isfinite(forecasts).all()
