"""Known ways in which an installation goes wrong. Nothing here imports torch, which may fail."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator
from glob import glob
from importlib.metadata import PackageNotFoundError, version

# For each kind of accelerator: its vendor's tools, its driver's files, and packages made for it.
SIGNS = {
    "cuda": (("nvidia-smi", "rocm-smi", "amd-smi"), ("/dev/nvidia[0-9]*", "/dev/kfd"), ()),
    "npu": (("npu-smi",), ("/dev/davinci*", "/usr/local/Ascend/driver"), ("torch-npu",)),
    "xpu": (("xpu-smi",), (), ()),
}


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def signs_of_accelerators() -> dict[str, str]:
    """For each kind of accelerator that this machine seems to have, what suggests it."""
    found = {}
    for kind, (tools, files, packages) in SIGNS.items():
        signs = [f"{tool} is installed" for tool in tools if shutil.which(tool)]
        signs += [f"{path} exists" for pattern in files for path in sorted(glob(pattern))]
        signs += [f"{package} is installed" for package in packages if installed(package)]
        if signs:
            found[kind] = signs[0]
    # The kernel's version names the chip even to an x86-64 Python under Rosetta.
    if platform.system() == "Darwin" and "ARM64" in platform.version():
        found["mps"] = "this Mac has Apple silicon"
    return found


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
    if npu:
        yield from _ascend_settings()


def _ascend_settings() -> Iterator[str]:
    """The variables under which torch_npu refuses to begin any capture."""
    slow = "so each kernel of a step or an update is launched on its own, which is slower"
    blocking = os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1"  # It switches the queue off.
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2" and not blocking:
        yield f"TASK_QUEUE_ENABLE=2 forbids graph capture on Ascend, {slow}. Set it to 1."
    allocator = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "")
    if "pin_memory_expandable_segments:True" in allocator:
        yield (
            f"pin_memory_expandable_segments forbids graph capture on Ascend, {slow}. "
            "Remove it from PYTORCH_NPU_ALLOC_CONF."
        )
