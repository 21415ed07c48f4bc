"""Finds out which back ends some work runs on, by watching the fused programs that it runs."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from torchrl_ext.devices import CPU
from torchrl_ext.devices.accelerator import Accelerator
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram
from torchrl_ext.fusion.runtime.program import Program


class Usage:
    """What has run while `watching`, since the last `clear`."""

    def __init__(self):
        self.clear()

    def clear(self):
        self._schedules, self._replays = {}, 0

    def describe(self):
        """How many programs ran on each back end, and how often a captured graph was replayed.

        A program is "eager" only if it has no generated code at all. What the host does beside an
        accelerator does not count.
        """
        programs = Counter()
        for schedule in self._schedules.values():
            runs = [run for run in schedule.runs() if run.accelerator] or schedule.runs()
            names = {run.backend.name for run in runs if run.backend.generates_code}
            programs.update(names or ["eager"])
        return {"programs": dict(programs), "graph_replays": self._replays}

    def problem(self, backend, captured, besides=()):
        """What is wrong, unless programs ran on this back end, and as graphs if `captured`.

        Any other back end is wrong too, unless it is in `besides`.
        """
        found = self.describe()
        if backend not in found["programs"] or set(found["programs"]) - {backend, *besides}:
            return f"it should run on the {backend} back end, but ran {found}"
        if captured and not found["graph_replays"]:
            return f"it should replay captured graphs, but ran {found}"
        return None

    @contextmanager
    def watching(self):
        with ExitStack() as stack:
            for cls in (Program, DeviceGraphProgram):
                for name in ("run", "step_once"):
                    noted = self._noting(getattr(cls, name))
                    stack.enter_context(mock.patch.object(cls, name, noted))
            capture = self._counting(Accelerator.capture)
            stack.enter_context(mock.patch.object(Accelerator, "capture", capture))
            yield self

    def _noting(self, run):
        def noted(program, *args, **kwargs):
            schedule = program._plan.schedule
            self._schedules[id(schedule)] = schedule
            return run(program, *args, **kwargs)

        return noted

    def _counting(self, capture):
        def counted(*args, **kwargs):
            def replay():
                self._replays += 1
                original()

            original = capture(*args, **kwargs)
            return replay

        return counted


def fastest_backend(device, inductor=True):
    if device == CPU:
        return "cpp"
    return "inductor" if inductor and device.has_inductor() else "eager"


def prove(check, device, inductor):
    """Run a check, and add to its result which back ends it ran on."""
    with Usage().watching() as usage:
        result = check() or {}
    expected = fastest_backend(device, inductor)
    # What is too short to repay compiling, such as an evaluation, runs on torch's own kernels.
    problem = usage.problem(expected, device.can_capture, besides=["eager"])
    if problem:
        raise RuntimeError(problem)
    return {**result, "ran": usage.describe()}
