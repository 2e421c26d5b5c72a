"""Detect a diverged model, in any task whose outputs are time series.

`check_outputs` fails a run. `describe_divergence` adds a note to any result, a file's included.
"""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from wormbench.errors import WormbenchError, format_name_list

MAX_MAGNITUDE = 1e6  # in standard deviations of the data
MAX_TRAILING_NAN_ROWS = 32
# A diverged unit has an R² below this, and this many times the typical unit's error.
MAX_DIVERGED_R2 = -1
MIN_ERROR_RATIO = 10


def check_outputs(
    outputs: np.ndarray, scored: np.ndarray, unit: str, column_names: Sequence[str]
) -> None:
    """Raise if a model's outputs for one unit explode, or are NaN throughout or at the end.

    A score replaces NaN by a default, which must not hide a broken model.

    Args:
        outputs: (rows, columns), in standard deviations of the data.
        scored: A mask of the same shape. Other entries may hold anything.
        unit: The name of the unit, for the error message.
        column_names: The name of each column, for the error message.
    """
    scored_rows = scored.any(axis=1)
    if not scored_rows.any():
        return
    exploded = scored & (np.abs(outputs) > np.float64(MAX_MAGNITUDE))
    if exploded.any():
        row, column = np.argwhere(exploded)[0]
        raise WormbenchError(
            f"The model diverged: it returned {outputs[row, column]:.3g} for {unit}, row {row}, "
            f"{column_names[column]}. Outputs must be within ±{MAX_MAGNITUDE:g} standard "
            "deviations. Lower its learning rate or bound its state."
        )
    valid_rows = np.flatnonzero((scored & ~np.isnan(outputs)).any(axis=1))
    if not len(valid_rows):
        raise WormbenchError(
            f"The model returned only NaN for {unit}. Check that its training did not diverge, "
            "and return a number where it has no estimate."
        )
    first_nan_row = valid_rows[-1] + 1
    if scored[first_nan_row:].any(axis=1).sum() > MAX_TRAILING_NAN_ROWS:
        raise WormbenchError(
            f"The model diverged: it returned only NaN for {unit} from row {first_nan_row} on. "
            "Bound its state."
        )


def describe_divergence(r2_by_unit: Mapping[str, float], unit_kind: str) -> list[str]:
    """Return a note that names the diverged units, worst first, or an empty list.

    The typical error is that of the median unit, or that of the targets' mean if it is smaller.
    """
    typical_error = min(1 - median(r2_by_unit.values()), 1)
    r2_limit = min(1 - MIN_ERROR_RATIO * typical_error, MAX_DIVERGED_R2)
    diverged = sorted((r2, unit) for unit, r2 in r2_by_unit.items() if r2 < r2_limit)
    if not diverged:
        return []
    names = format_name_list(f"{unit} (R² {r2:.3g})" for r2, unit in diverged)
    return [
        f"The predictions diverge, or are on the wrong scale, for {unit_kind} {names}. "
        "That dominates the score and widens its interval."
    ]
