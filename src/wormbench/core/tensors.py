"""Accept tensors wherever arrays are accepted, without importing torch.

Imports nothing from wormbench: the Hub's copy of the metric carries this file.
"""

from typing import Any

import numpy as np


def as_array(values: Any) -> np.ndarray:
    """Convert an array, a list, or a tensor on any device. Masked entries become NaN."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
        return values.numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return np.array([as_array(value) for value in values])
    if hasattr(values, "filled"):
        return values.astype(np.float64).filled(np.nan)
    return np.asarray(values)
