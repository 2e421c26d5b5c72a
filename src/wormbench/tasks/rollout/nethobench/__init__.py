"""The realism and fidelity scores of Nethobench 0.2.0, written from their definitions.

They are easy to game, so they are shown beside trivial forecasts and never ranked.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from wormbench.core.tensors import as_array
from wormbench.errors import WormbenchError
from wormbench.tasks.rollout.nethobench import distribution, geometry, relational, temporal
from wormbench.tasks.rollout.nethobench.common import average_defined

MIN_SEQUENCES = 2
MIN_STEPS = 60
MIN_REGIONS = 2
MIN_REGION_SD = 1e-6
STATE_METRICS = [
    *(f"LatentStateOccupancyK{state_count}" for state_count in geometry.STATE_COUNTS),
    *(
        f"LatentStateTransitionLag{lag}K{geometry.TRANSITION_STATE_COUNT}"
        for lag in geometry.TRANSITION_LAGS
    ),
]
# Each family's weight in the composite score, and its metrics.
FAMILIES = {
    "distribution": (0.22, ["KL_or_JSD", "QNT", "MOM", "Mean"]),
    "temporal_spectral": (0.18, ["TRJDIST", "ACF", "PSD"]),
    "relational": (0.24, ["GRAPH", "CrossRegionMI", "LaggedCovariance", "ImpulseResponse"]),
    "geometry": (0.18, ["MANI", "SubspaceAngle"]),
    "state_dynamics": (0.18, STATE_METRICS),
}


def realism(truth: Any, forecast: Any, rate_hz: float = 30) -> dict[str, float]:
    """Score (sequences, steps, regions) forecasts. An undefined score is NaN."""
    truth = np.array(as_array(truth), dtype=np.float64, order="C")
    forecast = np.array(as_array(forecast), dtype=np.float64, order="C")
    _validate_inputs(truth, forecast, rate_hz)
    metrics: dict[str, float] = {}
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [
            pool.submit(relational.score_fidelity, truth, forecast),
            pool.submit(relational.score_relational, truth, forecast),
            pool.submit(distribution.score_distribution, truth, forecast),
            pool.submit(temporal.score_temporal, truth, forecast, rate_hz),
            pool.submit(geometry.score_geometry, truth, forecast),
        ]
        for future in futures:
            metrics |= future.result()
    family_scores = {
        family: average_defined([metrics[name] for name in metric_names])
        for family, (_, metric_names) in FAMILIES.items()
    }
    family_weights = [weight for weight, _ in FAMILIES.values()]
    return {
        **{f"{name}_score": float(value) for name, value in metrics.items()},
        **{f"family_{family}": value for family, value in family_scores.items()},
        "composite_score": average_defined(list(family_scores.values()), family_weights),
        "FIDELITY_SCORE": average_defined([metrics["Error"], metrics["MI"]], [0.65, 0.35]),
    }


def _validate_inputs(truth: np.ndarray, forecast: np.ndarray, rate_hz: float) -> None:
    min_shape = (MIN_SEQUENCES, MIN_STEPS, MIN_REGIONS)
    if truth.shape != forecast.shape or truth.ndim != 3 or np.less(truth.shape, min_shape).any():
        raise WormbenchError(
            "`truth` and `forecast` must have the same shape (sequences, steps, regions), of at "
            f"least {min_shape}; got {truth.shape} and {forecast.shape}."
        )
    if not rate_hz > 0:
        raise WormbenchError(f"`rate_hz` must be > 0; got {rate_hz}.")
    for name, values in (("truth", truth), ("forecast", forecast)):
        if not np.isfinite(values).all():
            raise WormbenchError(f"`{name}` must hold only finite values.")
        region_sds = values.std(axis=(0, 1))
        if region_sds.min() < MIN_REGION_SD:
            raise WormbenchError(
                f"Realism is undefined, because region {region_sds.argmin()} of `{name}` is "
                f"constant over all sequences. Its standard deviation must be >= {MIN_REGION_SD}."
            )
