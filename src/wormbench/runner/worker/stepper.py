"""Feed frames to a streaming model's `step`, with the context window that it declares."""

from numbers import Integral
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError

MAX_CONTEXT = 100_000
GAP_VALUES = {"x": 0, "mask": False, "behaviour": np.nan}  # in the order of `step`'s arguments


class Stepper:
    """Wraps a streaming model, and buffers the last `context` frames if it has a `context`."""

    def __init__(self, model: Any) -> None:
        context = getattr(model, "context", None)
        if context is not None and not (
            isinstance(context, Integral) and 0 < int(context) <= MAX_CONTEXT
        ):
            raise WormbenchError(
                f"context must be a whole number of frames from 1 to {MAX_CONTEXT:,}, or None; "
                f"got {context!r}."
            )
        self.model = model
        self.context = None if context is None else int(context)
        self._buffers: list[_FrameBuffer] = []

    def reset(self) -> None:
        if hasattr(self.model, "reset"):
            self.model.reset()

    def step(self, *inputs: np.ndarray) -> Any:
        """Call the model's `step`. Each input is (B, K), or (B, N, K) for N new frames."""
        if not self.context:
            return self.model.step(*inputs)
        self._buffers = self._buffers or [
            _FrameBuffer(name, array, self.context)
            for name, array in zip(GAP_VALUES, inputs, strict=False)
        ]
        return self.model.step(*map(_FrameBuffer.append_frames, self._buffers, inputs))


class _FrameBuffer:
    """The last `length` frames, in an array of twice that length so that they are seldom moved."""

    def __init__(self, input_name: str, template: np.ndarray, length: int) -> None:
        self._frames = create_gap_frames(input_name, (len(template), 2 * length), template)
        self._length = length
        self._end = length

    def append_frames(self, new_frames: np.ndarray) -> np.ndarray:
        """Append `new_frames`, and return a copy of the window, which the model may modify."""
        length = self._length
        new_frames = new_frames.reshape(len(new_frames), -1, new_frames.shape[-1])[:, -length:]
        frame_count = new_frames.shape[1]
        if self._end + frame_count > 2 * length:
            self._frames[:, :length] = self._frames[:, self._end - length : self._end]
            self._end = length
        self._frames[:, self._end : self._end + frame_count] = new_frames
        self._end += frame_count
        return self._frames[:, self._end - length : self._end].copy()


def create_gap_frames(input_name: str, shape: tuple[int, ...], template: np.ndarray) -> np.ndarray:
    """Return frames without samples, with the last axis and the dtype of `template`."""
    return np.full((*shape, template.shape[-1]), GAP_VALUES[input_name], template.dtype)


def is_streaming_model(model: Any) -> bool:
    """Return whether `model` has `step` but no `predict`, beside which `step` means nothing."""
    return not hasattr(model, "predict") and callable(getattr(model, "step", None))
