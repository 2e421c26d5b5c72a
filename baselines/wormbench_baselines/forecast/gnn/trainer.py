"""Train the GNN with the published procedure on any device, and checkpoint it."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from wormbench import TrainingSet, WormbenchError, atomic_writer
from wormbench_baselines.forecast.gnn import cpu, fused
from wormbench_baselines.forecast.gnn.network import Batch, Network

WINDOW_LENGTH = 64
STRIDE = 32
BATCH_SIZE = 32


def cut_windows(train: TrainingSet) -> Tensor:
    """Return (windows + 1, 4, T, K), in `Batch` field order. The last window is for padding."""
    horizon = train.horizon
    windows = []
    for animal in train:
        x = animal.x
        mask = animal.mask
        fields = np.array(
            [x[:-horizon], mask[:-horizon], x[horizon:], mask[:-horizon] & mask[horizon:]],
            dtype=np.float32,
        )
        windows += [
            fields[:, start : start + WINDOW_LENGTH]
            for start in range(0, len(x) - WINDOW_LENGTH - horizon, STRIDE)
        ]
    if not windows:
        raise WormbenchError(
            f"The GNN needs a recording of more than {WINDOW_LENGTH + horizon} frames; "
            f"the longest has {max((len(animal.x) for animal in train), default=0)}."
        )
    return torch.from_numpy(np.array([*windows, np.zeros_like(windows[0])]))


def select_kernel(device: torch.device, neuron_count: int) -> fused.GradientKernel | None:
    """Return the analytic gradient kernel for `device`, or None if it has none."""
    if device.type == "cpu":
        return cpu.compute_gradients
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if has_tf32 and find_spec("triton"):
        from wormbench_baselines.forecast.gnn import gpu

        return gpu.compute_gradients if neuron_count <= gpu.MAX_NEURONS.value else None
    return None


class Trainer:
    def __init__(self, network: Network, windows: Tensor, learning_rate: float, fast: bool) -> None:
        device = network.weights.device
        self.network = network
        self.windows = windows.to(device)
        self.kernel = select_kernel(device, windows.shape[-1]) if fast else None
        uses_cuda_graph = fast and device.type == "cuda"
        self.optimiser = torch.optim.Adam(
            network.parameters(), learning_rate, fused=fast, capturable=uses_cuda_graph
        )
        # Allocate Adam's state now, since checkpoints and CUDA graphs write to it in place.
        for parameter in network.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimiser.step()
        for state in self.optimiser.state.values():
            state["step"].zero_()
        self.step: Callable[[Tensor], None] = (
            self._record_graph() if uses_cuda_graph else self._step
        )

    def run_epoch(self, rng: np.random.Generator) -> None:
        window_count = len(self.windows) - 1
        order = np.append(
            rng.permutation(window_count), np.full(-window_count % BATCH_SIZE, window_count)
        )
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1 if self.kernel else thread_count)  # idle threads would only spin
        for indices in torch.from_numpy(order).to(self.windows.device).split(BATCH_SIZE):
            self.step(indices)
        torch.set_num_threads(thread_count)

    def save_checkpoint(self, path: Path, epochs: int) -> None:
        with atomic_writer(path) as file:
            file.write(
                safetensors.torch.save({**self._collect_tensors(), "epochs": torch.tensor(epochs)})
            )

    def load_checkpoint(self, path: Path) -> int:
        """Load a checkpoint in place, and return its number of completed epochs."""
        checkpoint = safetensors.torch.load_file(path)
        for name, tensor in self._collect_tensors().items():
            tensor.copy_(checkpoint[name])
        return int(checkpoint["epochs"])

    def _collect_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.network.named_parameters():
            tensors[name] = parameter.detach()
            tensors |= {
                f"{name}/{key}": value for key, value in self.optimiser.state[parameter].items()
            }
        return tensors

    def _backward(self, indices: Tensor) -> None:
        fused.backward(self.network, Batch(*self.windows[indices].unbind(1)), self.kernel)

    def _step(self, indices: Tensor) -> None:
        self._backward(indices)
        self.optimiser.step()

    def _record_graph(self) -> Callable[[Tensor], None]:
        """Record one step as a CUDA graph, so that Python launches nothing during training."""
        static_indices = torch.zeros(BATCH_SIZE, dtype=torch.int64, device=self.windows.device)
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._backward(static_indices)  # compiles the kernels, and changes no weight
        with torch.cuda.graph(graph, stream=stream):
            self._step(static_indices)

        def replay(indices: Tensor) -> None:
            static_indices.copy_(indices)
            graph.replay()

        return replay
