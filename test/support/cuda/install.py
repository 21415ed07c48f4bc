"""Makes a virtual environment whose Python has a CUDA build of torch and two stand-in GPUs.

All other packages come from the environment that runs this script. It needs Linux on x86-64, g++
and binutils, and no NVIDIA library or driver. `__init__.py` says what the stand-in can show.
"""

import argparse
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path

HERE = Path(__file__).absolute().parent
HEADERS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"]
NVIDIA_LIBRARY = re.compile(r"NEEDED\s+(lib(?:cu|nccl|nv)\S+)")
NVIDIA_SYMBOL = re.compile(r"(__)?cu[A-Za-z]|p?nccl|nv[a-z]|_Z\d*nccl|_ZN?\d+nvshmem")
DRIVER = "libcuda.so.1"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def install_packages(folder, site, torch):
    def install(*packages, where=("--python", folder / "bin/python")):
        output_of(sys.executable, "-m", "pip", *where, "install", "--no-deps", *packages)

    install("--no-compile", torch)
    (installed,) = distributions(name="torch", path=[str(site)])
    tritons = [each for each in installed.requires if each.startswith("triton")]
    if not tritons:
        sys.exit(f"{torch} gave {installed.version}, which is no CUDA build. Name another version.")
    install("--no-compile", *tritons)
    install("--upgrade", "--target", folder / "headers", *HEADERS, where=())


def symbols_by_version(libraries, headers):
    """What torch and Triton want of NVIDIA's libraries. Those without a version are under ""."""
    wanted = defaultdict(set)
    for line in output_of("nm", "-Duj", *libraries).split():
        name, _, version = line.partition("@")
        if version.startswith(("libcu", "libnv", "NVSHMEM")) or NVIDIA_SYMBOL.match(name):
            wanted[version].add(name)
    looked_up = re.findall(r"CUDAAPI (cu\w+)\(", (headers / "cuda.h").read_text())
    wanted[""] |= {name + suffix for name in looked_up for suffix in ("", "_v2")}
    return wanted


def build_library(target, libraries, headers):
    """One library stands in for all. A function that `native/` lacks succeeds and does nothing."""
    wanted = symbols_by_version(libraries, headers)
    names = sorted(set().union(*wanted.values()))
    defaults = [f"__attribute__((weak)) long {name}() {{ return 0; }}" for name in names]
    versions = [f"{key} {{ global: {'; '.join(wanted[key])}; }};" for key in wanted if key]
    with tempfile.TemporaryDirectory() as work:
        Path(work, "defaults.c").write_text("\n".join(defaults))
        Path(work, "versions").write_text("\n".join(versions))
        output_of(
            *("g++", "-O1", "-shared", "-fPIC", f"-I{headers}", "-o", target),
            *(f"-Wl,--version-script={work}/versions", f"-Wl,-soname,{DRIVER}"),
            *HERE.glob("native/*.cpp"),
            *("-x", "c", f"{work}/defaults.c"),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("torch", help="a release for CUDA 13, as in torch==2.14.1")
    options = parser.parse_args()
    folder = options.folder
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (startup := site / "stand_in.pth").unlink(missing_ok=True)  # pip must not see the other torch.
    install_packages(folder, site, options.torch)

    libraries = list(site.glob("torch/lib/*.so"))
    home = site / "nvidia/cu13/lib"  # Where torch looks for them.
    home.mkdir(parents=True, exist_ok=True)
    build_library(home / DRIVER, libraries, folder / "headers/nvidia/cu13/include")
    needed = set(NVIDIA_LIBRARY.findall(output_of("objdump", "-p", *libraries)))
    for name in needed - {DRIVER} | {"libcuda.so"}:
        (home / name).unlink(missing_ok=True)
        (home / name).symlink_to(DRIVER)
    startup.write_text(
        f"{HERE.parents[1]}\n"
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        f"import support.cuda.startup; support.cuda.startup.begin({str(home)!r})\n"
    )


if __name__ == "__main__":
    main()
