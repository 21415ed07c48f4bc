"""`backend=` and `num_collectors=` for a subclass. Uses private names of TorchRL."""

from __future__ import annotations

from typing import Any

from torchrl.collectors import Collector

from torchrl_ext import upstream
from torchrl_ext.errors import UsageError

_get_service_backend = upstream.find("torchrl._comm.backends:_get_service_backend", lambda: None)


class Dispatch(type(Collector)):  # type: ignore[misc]
    """`Collector` can hand its work to other processes, but refuses to for a subclass."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        backend = kwargs.get("backend") or _get_service_backend()
        if backend is None and kwargs.get("num_collectors") is not None:
            backend = "process"
        if backend not in (None, "direct"):
            workers = cls._worker_class(kwargs.pop("fuse", "auto"))
            if "collector_class" not in (kwargs.get("backend_options") or {}):
                kwargs.setdefault("collector_class", workers)
            return Collector(*args, **kwargs)
        kwargs.pop("backend", None)
        count, sync = kwargs.pop("num_collectors", None), kwargs.pop("sync", None)
        if kwargs.pop("backend_options", None) or count not in (None, 1) or sync is not None:
            raise UsageError(
                "backend='direct' runs one collector in this process. It takes no backend_options "
                "or sync, and at most one for num_collectors."
            )
        if hasattr(cls, "_normalize_direct_env_fn"):
            args, kwargs = cls._normalize_direct_env_fn(args, kwargs)
        return super().__call__(*args, **kwargs)
