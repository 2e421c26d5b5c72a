"""The rollout task's measure. The published metric includes this file, so it imports nothing."""


def compute_r2_against_mean(error: float, error_of_mean: float) -> float:
    """Return R² from two sums of squared errors. The training mean scores 0."""
    return float(1 - error / max(error_of_mean, 1e-12))
