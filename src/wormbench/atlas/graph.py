"""A wiring diagram, as models receive it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest


@dataclass(frozen=True, eq=False)
class Graph:
    """Weights of chemical synapses and gap junctions, both (K, K) and [receiver, sender]."""

    chem: np.ndarray
    gap: np.ndarray
    name: str = "custom"
    description: str = ""
    # True where edges mean "reads from", so that only a neuron's senders are its neighbours.
    senders_only: bool = False

    def __post_init__(self) -> None:
        for layer in ("chem", "gap"):
            weights = np.array(getattr(self, layer), dtype=np.float64, order="C")
            if weights.shape != np.shape(self.chem)[:1] * 2 or weights.ndim != 2:
                raise WormbenchError(
                    "`chem` and `gap` must both have shape (K, K); "
                    f"Graph.{layer} has shape {weights.shape}."
                )
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise WormbenchError(
                    f"Graph.{layer} must be finite and >= 0; got negative or non-finite weights."
                )
            object.__setattr__(self, layer, weights)

    @property
    def neighbours(self) -> np.ndarray:
        """Return a (K, K) mask whose row i marks the other neurons that share an edge with i."""
        adjacency = (self.chem > 0) | (self.gap > 0)
        if not self.senders_only:
            adjacency = adjacency | adjacency.T
        return adjacency & ~np.eye(len(adjacency), dtype=bool)

    @property
    def digest(self) -> str:
        return compute_digest(self.senders_only, (self.chem, self.gap))

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Serialize the graph for a worker, as JSON fields and named arrays."""
        fields = {"name": self.name, "senders_only": self.senders_only}
        return fields, {"chem": self.chem, "gap": self.gap}

    @classmethod
    def unpack(cls, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Graph":
        return cls(arrays["chem"], arrays["gap"], **fields)
