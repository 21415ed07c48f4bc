"""Repeats an algorithm's update as a fused function, with gradients averaged over the ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from torchrl_ext.algorithms.addition import AddedLoss
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import MIN_STEPS, TOO_SHORT, Ledger, Meter, Options, Plan, SetUp
from torchrl_ext.jit import Calls

# With fuse="auto", so many updates repay a graph on an accelerator. On the CPU, their work decides.
ACCELERATOR_UPDATES = 1000
WARM_UP_UPDATES = 4  # Enough to trace, to check the code and to capture.


class Updates:
    """Runs `update() -> metrics` many times. The update keeps all its state in tensors.

    Args:
        update: One step of the optimiser. It averages gradients by calling `average`.
        state: What it reads and writes, by name.
        ranks: The ranks to average over.
        fuse: Whether to trace and compile it, or "auto". "exact" traces it, and compiles nothing.
        total: How many updates the whole run has.
        added_loss: One of the user's, which the update calls.
    """

    def __init__(
        self,
        update: Callable[[], Tensor],
        state: Mapping[str, object],
        ranks: Ranks,
        fuse: bool | str,
        total: int,
        added_loss: AddedLoss | None = None,
    ) -> None:
        self._ranks, self._warm, self._added_loss = ranks, False, added_loss
        self._told: set[str] = set()
        self._update, self._state, self._total = update, {**state, "ranks": ranks}, total
        if added_loss is not None:
            self._state["added_loss"] = added_loss
        self._options = options = Options.decode(fuse)
        self._calls: Calls | None = None
        self._reason = TOO_SHORT if options.traces else "fuse=False"
        on_cpu = ranks.device == CPU
        least = MIN_STEPS if on_cpu else ACCELERATOR_UPDATES
        if options.insists or (options.traces and total >= least):
            self._calls = Calls("the update", self._state, options, total, owner=self)
        self._must_weigh = on_cpu and not options.insists

    @property
    def plan(self) -> Plan:
        return Plan("stock", self._reason) if self._calls is None else self._calls.plan

    @property
    def fused(self) -> bool:
        return self.plan.path == "fused"

    def average(self, flat: Tensor) -> Tensor:
        return flat if self._ranks.world_size == 1 else self._ranks.average_(flat.clone())

    @torch.no_grad()
    def run(self, count: int) -> Tensor:
        """The metrics of each of `count` updates, stacked."""
        if self._calls is None:
            return torch.stack([self._update() for _ in range(count)])
        rows = self._calls.repeat(self._update, count)
        for note in set(self._calls.notes) - self._told:
            self._told.add(note)
            warnings.warn(f"torchrl_ext: in the update, {note}.", SlowPathWarning, stacklevel=2)
        return rows[0].unsqueeze(0) if count == 1 else torch.stack(rows)

    @torch.no_grad()
    def warm_up(self, written: Iterable[Tensor], before_each: Callable[[], object]) -> None:
        """The first time, trace and compile on updates that are then undone.

        A traced update rounds differently from a compiled one. This way every update that counts
        is compiled, wherever a run was resumed. The first replay is audited, so a gradient that
        tracing loses is found here too.

        Args:
            written: The weights and the optimisers' state.
            before_each: Makes the data ready for one update.
        """
        if self._warm or not self.fused:
            return
        self._warm, tensors = True, list(written)
        start = [tensor.clone() for tensor in tensors]
        devices = (CPU, self._ranks.device)
        generators = {g: g.get_state() for g in (each.default_generator() for each in devices)}
        undo_added = self._added_loss and self._added_loss.remember()

        def undo() -> None:
            if undo_added:
                undo_added()
            for tensor, value in zip(tensors, start, strict=True):
                tensor.copy_(value)
            for generator, state in generators.items():
                generator.set_state(state)

        if self._must_weigh:
            self._weigh(before_each)
            undo()
        for _ in range(WARM_UP_UPDATES if self.fused else 0):
            before_each()
            self.run(1)
        undo()

    def _weigh(self, before_each: Callable[[], object]) -> None:
        """Choose between Python, a graph and compiled code, by the work of one update."""
        before_each()
        meter = Meter()
        meter.run(self._update)
        # Every rank, and every resumed run, has to choose alike. Python's calls vary with caches.
        work = replace(meter.work, calls=meter.work.ops)
        ledger, self._calls = Ledger(self._options, self._total), None
        if ledger.repays_tracing(work, traces=2):
            options = replace(self._options, compiles=ledger.compiles(work), set_up=SetUp.AT_ONCE)
            self._calls = Calls("the update", self._state, options, self._total, owner=self)

    def synchronize(self, written: Iterable[Tensor]) -> None:
        """Make the ranks' weights and optimisers bit-equal again, after an iteration's updates.

        All ranks step on the same gradient, but need not round alike: an NPU's norm adds in no
        fixed order, and nodes may have different CPUs. Left alone, those last bits would drift.
        """
        adopt_rank_zero(self._ranks, [tensor for tensor in written if tensor.is_floating_point()])
