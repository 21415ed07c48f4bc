"""Under `torchrl-ext explain`, logs each plan when it changes. It keeps no user's object alive."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any, Literal

import torch

from torchrl_ext import plan_log
from torchrl_ext.fusion.plan import Plan
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.trace.watch import Watch
from torchrl_ext.fusion.trace.work import Meter

PLAN_LOG = os.environ.get(plan_log.VARIABLE, "")

_logged: dict[tuple[int, str], tuple[Plan, set[tuple[str, int]]]] = {}


def report_plan(
    kind: Literal["function", "collector"], owner: object, subject: Any, plan: Plan
) -> None:
    """Call this after a call or a batch, if there is a `PLAN_LOG`.

    Args:
        kind: What has the plan.
        owner: The object that holds its traces.
        subject: The function, or the collector's class.
        plan: The plan.
    """
    watcher = getattr(sys.getprofile(), "__self__", None)
    if isinstance(watcher, Watch | Meter) or torch.compiler.is_compiling():
        return  # It is a part of another's trace, which could not repeat a write to a file.
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    file, line = site = frame.f_code.co_filename, frame.f_lineno
    name = getattr(subject, "__qualname__", type(subject).__qualname__)
    known, sites = _logged.get((id(owner), name), (None, set()))
    if known == plan and site in sites:
        return
    _logged[id(owner), name] = plan, sites | {site}
    code = getattr(inspect.unwrap(subject), "__code__", None)
    entry = plan_log.Entry(
        kind=kind,
        owner=f"{os.getpid()}:{id(owner)}",
        name=name,
        definition="" if code is None else f"{code.co_filename}:{code.co_firstlineno}",
        site=f"{file}:{line}",
        path=plan.path,
        reasons=list(plan.parts) or [plan.reason],
        compiled=plan.compiled,
        obstacles=list(plan.obstacles),
        simulator=plan.simulator,
        switched_off=plan.switched_off,
    )
    plan_log.append(PLAN_LOG, entry)
