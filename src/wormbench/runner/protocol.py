"""The messages between the harness and a model's process. docs/protocol.md is the reference."""

import json
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

MAGIC = b"WB01"
LENGTHS = struct.Struct("<QQ")
MAX_JSON_BYTES = 16 << 20

Arrays = Mapping[str, np.ndarray]


class ProtocolError(Exception):
    """The peer sent bytes that are not a valid message."""


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)

    def encode(self) -> bytes:
        header = json.dumps(self.fields).encode()
        blob = encode_arrays(self.arrays)
        return b"".join((MAGIC, LENGTHS.pack(len(header), len(blob)), header, blob))


def encode_arrays(arrays: Arrays) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous) if arrays else b""


def decode_arrays(blob: bytes) -> Arrays:
    try:
        return safetensors.numpy.load(blob) if blob else {}
    except Exception:  # besides SafetensorError, dtypes that NumPy lacks raise KeyError
        raise ProtocolError("its arrays are not safetensors of a type that NumPy has") from None


def read_message(read: Callable[[int], bytes], max_bytes: float = float("inf")) -> Message:
    """Read one message. Raises EOFError if the stream ends first."""

    def read_exactly(size: int) -> bytes:
        if len(content := read(size)) < size:
            raise EOFError
        return content

    if (prefix := read_exactly(len(MAGIC))) != MAGIC:
        raise ProtocolError(f"it starts with {prefix!r}, not {MAGIC!r}")
    header_size, blob_size = LENGTHS.unpack(read_exactly(LENGTHS.size))
    if header_size > MAX_JSON_BYTES or blob_size > max_bytes:
        raise ProtocolError(f"its {header_size + blob_size:,} bytes are over the output limit")
    try:
        fields = json.loads(read_exactly(header_size))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ProtocolError("its header is not a JSON object")
    return Message(fields, decode_arrays(read_exactly(blob_size)))
