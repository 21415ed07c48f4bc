"""`py:` envs: the user's own factory."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.errors import UsageError, check_call, nearest


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    factory = load_function(name)
    check_call(f"py:{name}", factory, num_envs, device.torch, **kwargs)
    env = factory(num_envs, device.torch, **kwargs)
    if not isinstance(env, EnvBase):
        raise UsageError(f"py:{name} returned a {type(env).__name__}, not a TorchRL EnvBase.")
    if tuple(env.batch_size) != (num_envs,):
        raise UsageError(
            f"py:{name} returned an env of batch size {list(env.batch_size)}. "
            f"It must batch the num_envs that it is given: [{num_envs}]."
        )
    return env


def load_function(name: str) -> Callable[..., Any]:
    """The function that "MODULE_OR_FILE:NAME" stands for."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(f"{name!r} should be MODULE_OR_FILE:FUNCTION, as in my_env.py:make.")
    module = _load_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UsageError(
            f"{source} has no function {attribute!r}.{nearest(attribute, vars(module))}"
        )
    return function


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`; an installed script leaves it out.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. A file's name must end in .py.") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {str(path)!r}; paths start from {os.getcwd()}.")
    path = path.resolve()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import its neighbours.
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
