"""Compiles C++ functions, and keeps them on disk.

The cache holds libraries, each named by the hash of its bytes, and one small file per function
that names its library. All are put in place by a rename and checked before they are loaded, so
processes can share the cache, and a damaged entry is only compiled again.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchrl_ext.devices.cores import usable_cores
from torchrl_ext.fusion.errors import CompileError

logger = logging.getLogger("torchrl_ext")

FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-fopenmp-simd", "-fwrapv", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)
# These passes turn selects into branches, after which g++ does not vectorise a clamp or a `where`.
GCC_FLAGS = ("-fno-tree-pre", "-fno-thread-jumps")
# The first that the compiler takes counts: that for x86-64, that for Arm, or none.
TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-mcpu=native",), ())
MAX_COMPILERS, FUNCTIONS_PER_COMPILER = 4, 8  # At a time, and at least.
HERE = Path(__file__).parent
HEADERS = ("arithmetic.h", "products.h", "random.h")  # What generated kernels call.

_addresses: dict[str, int] = {}
_libraries: dict[Path, ctypes.CDLL] = {}


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # Covers its version, the flags, this CPU's features and the headers.


def find_compiler() -> Compiler:
    return _probe(os.environ.get("CXX"), os.environ.get("PATH"))


@functools.cache
def _probe(chosen: str | None, path: str | None) -> Compiler:
    found = (shutil.which(name, path=path) for name in ("g++", "clang++", "c++"))
    command = shlex.split(chosen) if chosen else [*filter(None, found)][:1]
    for tuning in TUNINGS if command else ():
        with suppress(CompileError):
            macros = _run([*command, *FLAGS, *tuning, "-dM", "-E", "-x", "c++", "-"], "")
            flags = (*FLAGS, *tuning, *(() if "__clang__" in macros else GCC_FLAGS))
            described = flags, sorted(macros.splitlines()), read(*HEADERS)
            identity = _digest(repr(described).encode())
            return Compiler((*command, *flags), identity)
    tried = f"CXX={chosen} does not work" if chosen else "none of g++, clang++ and c++ works"
    raise CompileError(f"no C++ compiler was found ({tried})", "cpp")


def cache_directory() -> Path:
    if chosen := os.environ.get("TORCHRL_EXT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torchrl_ext")


def load(sources: Iterable[str]) -> dict[str, int]:
    """The address of the function in each source, which calls it NAME."""
    compiler = find_compiler()
    names = {source: "f" + _digest((compiler.identity + source).encode()) for source in sources}
    cache = cache_directory()
    missing = {name: source for source, name in names.items() if not _recall(name, cache)}
    if missing:
        _announce()
        try:
            _build_in_parts(compiler, missing, cache)
        except OSError:  # The cache is full, read-only, or may not hold programs.
            try:
                with tempfile.TemporaryDirectory() as spare:
                    _build(compiler, missing, Path(spare))
            except OSError as error:
                raise CompileError(f"compiled code cannot be loaded ({error})", "cpp") from error
    return {source: _addresses[name] for source, name in names.items()}


def _recall(name: str, cache: Path) -> bool:
    if name not in _addresses:
        with suppress(OSError, ValueError, AttributeError):
            _bind(name, cache / f"{(cache / name).read_text()}.so")
    return name in _addresses


def _bind(name: str, library: Path) -> None:
    if library not in _libraries:
        if _digest(library.read_bytes()) != library.stem:
            raise OSError(f"{library} is damaged")
        _libraries[library] = ctypes.CDLL(str(library.absolute()))
    _addresses[name] = ctypes.cast(_libraries[library][name], ctypes.c_void_p).value or 0


def link(compiler: Compiler, sources: dict[str, str], library: Path) -> None:
    """Write a shared library with one function for each source, named by its key."""
    text = read(*HEADERS) + "".join(code.replace("NAME", name) for name, code in sources.items())
    _run([*compiler.command, "-shared", "-o", str(library), "-x", "c++", "-"], text)


def _build_in_parts(compiler: Compiler, sources: dict[str, str], cache: Path) -> None:
    count = max(1, min(usable_cores(), MAX_COMPILERS, len(sources) // FUNCTIONS_PER_COMPILER))
    parts = [dict(list(sources.items())[i::count]) for i in range(count)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda part: _build(compiler, part, cache), parts))


def _build(compiler: Compiler, sources: dict[str, str], cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, "built.so").absolute()
        link(compiler, sources, built)
        library = built.replace(cache / f"{_digest(built.read_bytes())}.so")
        for name in sources:
            _bind(name, library)
            pointer = Path(folder, name)
            pointer.write_text(library.stem)
            pointer.replace(cache / name)


def _run(command: list[str], text: str) -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except OSError as error:
        raise CompileError(f"{command[0]} cannot be run ({error})", "cpp") from error
    if done.returncode:
        raise CompileError(f"{command[0]} failed: {done.stderr.strip()[:2000]}", "cpp")
    return done.stdout


@functools.cache
def _announce() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logger.warning("torchrl_ext: compiling kernels; later runs take them from the cache.")


@functools.cache
def read(*names: str) -> str:
    """The text of some C++ files of this package."""
    return "".join((HERE / name).read_text() for name in names)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
