"""Read and write .npz files. Reading checks each array's header before it allocates anything."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import PathLike, atomic_writer

MAX_MEMBERS = 20_000
MAX_BYTES = 16 << 30
MAX_HEADER_BYTES = 10_000
NUMPY_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class SizeLimitError(WormbenchError):
    """The file exceeds a size limit, and may be otherwise valid."""


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    offset: int  # of the data within the member

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Archive:
    """The arrays of an open .npz file, by name."""

    def __init__(self, file: zipfile.ZipFile, label: str) -> None:
        self._file = file
        self._label = label
        members = [
            member
            for member in file.infolist()
            if not member.is_dir() and not Path(member.filename).name.startswith(".")
        ]
        if len(members) > MAX_MEMBERS:
            raise SizeLimitError(f"{label} holds more than {MAX_MEMBERS:,} arrays, the limit.")
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise SizeLimitError(f"{label} expands to more than {MAX_BYTES >> 30} GiB, the limit.")
        if any(member.compress_type not in NUMPY_COMPRESSIONS for member in members):
            raise WormbenchError(
                f"{label} uses a compression that NumPy does not write. Save it with np.savez."
            )
        self._headers: dict[str, ArrayHeader] = {}
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self._members) < len(members):
            raise WormbenchError(f"{label} holds two arrays of one name. Save each array once.")

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def read_header(self, name: str) -> ArrayHeader:
        if name not in self._headers:
            self._headers[name] = self._parse_header(name)
        return self._headers[name]

    def read(self, name: str) -> np.ndarray:
        """Load one array, read-only."""
        header = self.read_header(name)
        with self._translate_errors(name), self._file.open(self._members[name]) as stream:
            content = stream.read(header.offset + header.nbytes)
            values = np.frombuffer(content, header.dtype, offset=header.offset)
            return values.reshape(header.shape, order="F" if header.fortran_order else "C")

    def _parse_header(self, name: str) -> ArrayHeader:
        member = self._members[name]
        with self._translate_errors(name), self._file.open(member) as stream:
            is_version_1 = npy.read_magic(stream) == (1, 0)
            length_field = stream.peek(4)[: 2 if is_version_1 else 4]  # type: ignore[attr-defined]
            if int.from_bytes(length_field, "little") > MAX_HEADER_BYTES:
                raise ValueError("oversized header")
            parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = parse(stream)
            header = ArrayHeader(shape, dtype, fortran_order, stream.tell())
            if not dtype.hasobject and header.offset + header.nbytes != member.file_size:
                raise ValueError("size differs from header")
        if dtype.hasobject:
            raise WormbenchError(
                f"In {self._label}, {format_name_list([name])} is an object array (a dict, or "
                "lists of unequal length), which is never loaded. Save plain arrays: "
                "np.savez(path, **arrays)."
            )
        return header

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        """Convert a parser's exception to a `WormbenchError` that names the array."""
        try:
            yield
        except MemoryError:
            raise
        except Exception:  # zipfile, zlib and NumPy's header parser share no exception type
            raise WormbenchError(
                f"In {self._label}, {format_name_list([name])} is damaged or is not a NumPy array. "
                "Save the file again with np.savez."
            ) from None


@contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    path = Path(path)
    if not path.is_file():
        raise WormbenchError(f"There is no file {path}. Give the path of an .npz file.")
    with path.open("rb") as stream:
        has_zip_signature = stream.read(2) == b"PK"
        try:
            file = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
            raise WormbenchError(
                f"{path.name} is cut off or damaged. Save or copy it again."
                if has_zip_signature
                else f"{path.name} is not an .npz (zip) file. Save it with np.savez."
            ) from None
        with file:
            yield Archive(file, path.name)


def write_archive(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file atomically. Unlike np.savez, accept array names such as `file`."""
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asanyarray(array), allow_pickle=False)
