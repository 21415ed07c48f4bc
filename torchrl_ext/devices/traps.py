"""Known ways in which an installation goes wrong. Nothing here imports torch, which may fail."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def explain(import_error: BaseException | None) -> Iterator[str]:
    """What is wrong, given what `import torch` raised."""
    torch, npu = installed("torch") or "", installed("torch-npu")
    causes = ""
    while import_error is not None:
        causes += f"{import_error}\n"
        import_error = import_error.__cause__ or import_error.__context__
    if npu and any(library in causes for library in ("libhccl", "libascend", "CANN")):
        yield (
            "torch-npu is installed but Ascend's CANN toolkit is not found, which makes `import "
            "torch` fail. Install CANN and source its set_env.sh, or `pip uninstall torch-npu`, "
            "or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use torch without it."
        )
    series = ".".join((npu or "").split(".")[:2])
    if npu and (not torch.startswith(series + ".") or "Two accelerators" in causes):
        yield (
            f"torch-npu {npu} needs the CPU build of torch {series}, and torch is {torch}. "
            "Install versions that match."
        )
    if torch.endswith("+cpu") and not npu and shutil.which("nvidia-smi"):
        yield (
            f"This machine has NVIDIA's driver, but torch {torch} is a CPU-only build. "
            "Install a CUDA build of torch to use the cards."
        )
