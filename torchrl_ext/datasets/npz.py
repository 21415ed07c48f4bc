"""`.npz` files, read as streams: `numpy.load` would hold each entry whole."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from torchrl_ext.datasets.log import (
    NEXT,
    OBSERVATIONS,
    TERMINALS,
    TIMEOUTS,
    Arrays,
    Log,
    Piece,
    Writer,
)
from torchrl_ext.errors import UsageError, expand

PIECE_BYTES = 1 << 24
# Other layouts' names. If one were passed over, episodes would run into each other unnoticed.
OTHER_NAMES = {
    TERMINALS: ("terminal", "terminated", "terminations", "done", "dones"),
    TIMEOUTS: ("timeout", "truncated", "truncations", "truncateds"),
    NEXT + OBSERVATIONS: ("next_obs", "next_observation"),
}
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, TokenError)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class NpzLog(Log):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._path = expand(source).absolute()
        if not self._path.is_file():
            raise UsageError(f"There is no file {source} of logged episodes.")
        self._headers = {}
        with self._reading("it"), zipfile.ZipFile(self._path) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                if name != member:
                    with self._reading(repr(name)), archive.open(member) as stream:
                        self._headers[name] = _read_header(stream)
        self.names = list(self._headers)
        for name, header in self._headers.items():
            if header.dtype.hasobject:
                self.notes.append(f"{name!r} holds pickled objects, and is not read.")
        groups = {name.partition(".")[0] for name in self.names}
        for name, others in OTHER_NAMES.items():
            found = [other for other in others if other in groups]
            if found and name not in groups:
                raise UsageError(
                    f"{source} has {found[0]!r} and no {name!r}. Save it under that name. "
                    f"{TERMINALS!r} marks an episode's true end, and {TIMEOUTS!r} a time limit."
                )

    def pieces(self, names: Collection[str]) -> Iterator[Piece]:
        steps = self._count_steps(names)
        # A narrow dtype may be widened to 8 bytes.
        width = sum(8 * math.prod(self._headers[name].shape[1:]) for name in names)
        rows = max(1, PIECE_BYTES // max(1, width))
        with ExitStack() as stack:
            with self._reading("it"):
                archive = stack.enter_context(zipfile.ZipFile(self._path))
            readers = {
                name: stack.enter_context(closing(self._rows(archive, name, rows)))
                for name in names
            }
            for first in range(0, steps, rows):
                arrays = {name: next(reader) for name, reader in readers.items()}
                yield Piece(arrays, "row", first, first + rows >= steps)

    def explain_absence(self, name: str) -> str:
        group = name.partition(".")[0]
        if group in self._headers and self._headers[group].dtype.hasobject:
            return f" {_pickled(group)}"
        return ""

    def _count_steps(self, names: Collection[str]) -> int:
        counts = {}
        for name in names:
            shape, _, dtype = self._headers[name]
            if dtype.hasobject:
                raise UsageError(f"{self.source}: {_pickled(name)}")
            counts[name] = shape[0] if shape else 0
            if not counts[name]:
                raise UsageError(
                    f"{self.source}: {name!r} has the shape {shape}. It needs a row for each step."
                )
        (first, steps), *others = counts.items()
        for name, count in others:
            if count != steps:
                raise UsageError(
                    f"{self.source}: {name!r} has {count:,} rows, and {first!r} has {steps:,}. "
                    f"Give each one row for each step. What follows a step belongs in "
                    f"{NEXT + OBSERVATIONS!r}."
                )
        return steps

    def _rows(
        self, archive: zipfile.ZipFile, name: str, rows: int
    ) -> Generator[np.ndarray, None, None]:
        with self._reading(repr(name)), ExitStack() as stack:
            stream = stack.enter_context(archive.open(f"{name}.npy"))
            shape, fortran_order, dtype = header = _read_header(stream)
            if fortran_order:  # Each row is spread over the whole entry.
                spool = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, spool)
                spool.flush()
            for first in range(0, shape[0], rows):
                count = min(rows, shape[0] - first)
                if fortran_order:
                    yield np.memmap(spool, dtype, "r", 0, shape, "F")[first : first + count].copy()
                else:
                    content = stream.read(count * header.row_bytes)
                    yield np.frombuffer(content, dtype).reshape(count, *shape[1:])

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except DAMAGE as error:
            raise UsageError(
                f"{self.source}: {what} cannot be read ({error}). It has to be whole, as "
                "numpy.savez or numpy.savez_compressed wrote it."
            ) from None


class NpzWriter(Writer):
    """Each entry grows in a nameless file beside the target, until all are joined there."""

    def __init__(self, target: str, *about: Any) -> None:
        super().__init__(target, *about)
        self._path, self._stack = expand(target).absolute(), ExitStack()
        self._spools: dict[str, IO[bytes]] = {}
        self._rows: Arrays = {}
        self._steps = 0
        if os.path.lexists(self._path):
            raise UsageError(f"{target} exists already. Delete it, or choose another name.")
        if not self._path.parent.is_dir():
            raise UsageError(f"There is no folder {self._path.parent} for {target}.")

    def add(self, episode: Arrays) -> None:
        for name, values in episode.items():
            if name not in self._spools:
                spool = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
                self._spools[name] = self._stack.enter_context(spool)
                self._rows[name] = values[:1].copy()
            self._spools[name].write(values.tobytes())
        self._steps += len(episode[TERMINALS])

    def finish(self) -> None:
        with ExitStack() as undo:
            file = undo.enter_context(self._path.open("xb"))
            undo.callback(self._path.unlink)
            with file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for name, spool in self._spools.items():
                    header = npy.header_data_from_array_1_0(self._rows[name])
                    header["shape"] = self._steps, *self._rows[name].shape[1:]
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        npy.write_array_header_1_0(entry, header)
                        spool.seek(0)
                        shutil.copyfileobj(spool, entry)
            undo.pop_all()

    def close(self) -> None:
        self._stack.close()


def _read_header(stream: IO[bytes]) -> Header:
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    return Header(*read(stream))


def _pickled(name: str) -> str:
    return (
        f"{name!r} holds pickled objects, which are never loaded. Save one array of numbers, with "
        f"all episodes joined, or for a dict one for each key, as '{name}.KEY'."
    )
