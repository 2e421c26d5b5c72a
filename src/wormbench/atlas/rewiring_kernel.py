"""The inner loop of `rewire_graph`, in its own module so that Numba is imported lazily."""

import numpy as np

from wormbench.core.jit import compile_cached


@compile_cached(nogil=True)
def swap_endpoints(
    endpoints: np.ndarray,
    is_occupied: np.ndarray,
    length_bins: np.ndarray,
    first_indices: np.ndarray,
    second_indices: np.ndarray,
    flips: np.ndarray,
) -> None:
    """Replace (a, b) and (c, d) by (a, d) and (c, b), if those are vacant and in the same bins.

    Each attempt has two indices into `endpoints`, and a flag that reverses the second connection.
    `endpoints` and `is_occupied` are modified in place.
    """
    for attempt in range(len(first_indices)):
        first_index = first_indices[attempt]
        second_index = second_indices[attempt]
        flip = int(flips[attempt])
        a = endpoints[first_index, 0]
        b = endpoints[first_index, 1]
        c = endpoints[second_index, flip]
        d = endpoints[second_index, 1 - flip]
        if is_occupied[a, d] or is_occupied[c, b]:
            continue
        old_bins = (length_bins[a, b], length_bins[c, d])
        new_bins = (length_bins[a, d], length_bins[c, b])
        if old_bins == new_bins or old_bins == (new_bins[1], new_bins[0]):
            is_occupied[a, b] = is_occupied[b, a] = is_occupied[c, d] = is_occupied[d, c] = False
            is_occupied[a, d] = is_occupied[d, a] = is_occupied[c, b] = is_occupied[b, c] = True
            endpoints[first_index, 1] = d
            endpoints[second_index, 0] = c
            endpoints[second_index, 1] = b
