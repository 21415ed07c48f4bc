"""An env with Isaac Lab's interface or mjlab's, on any device, that logs many kinds of terms."""

import functools
import os
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from support import npu

TERMS = 20


def uncounted(method):
    """What the simulator itself reads and uploads is left out of the simulated card's tally."""

    @functools.wraps(method)
    def call(*args, **kwargs):
        before = npu.counts.copy()
        result = method(*args, **kwargs)
        npu.counts.clear()
        npu.counts.update(before)
        return result

    return call


class Chatty(gymnasium.Env):
    """Env i observes its age, and times out after `shortest + i` steps.

    A reset logs `Term/k`, which is k plus the mean length of the episodes: as a tensor for even k,
    and as a float for odd k. `Lengths` is a vector. From step `late` on, it also logs `Late/RANK`.
    Like Isaac Lab, it leaves the last log lying. With `mjlab`, each call begins a new one.
    """

    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, device, mjlab=False, shortest=2, late=None, **fields):
        self.num_envs, self.device, self.scene, self.late = num_envs, str(device), None, late
        mode = {"auto_reset": True} if mjlab else {"compute_final_obs": True}
        self.cfg = SimpleNamespace(**{"is_finite_horizon": False, **mode, **fields})
        self.limits = torch.arange(num_envs, device=self.device) + shortest
        self.ages, self.extras, self.steps = torch.zeros(num_envs, device=self.device), {}, 0
        if mjlab:
            self._manual_reset_pending = torch.zeros_like(self.ages, dtype=torch.bool)
        self.each_step = lambda steps: {}
        self.tallies = []  # The simulated card's, at each step.

    def observe(self):
        return {"policy": self.ages[:, None].clone(), "critic": -self.ages[:, None]}

    def restart(self, ids):
        mean = self.ages[ids].mean()
        log = {f"Term/{k}": float(mean + k) if k % 2 else mean + k for k in range(TERMS)}
        log["Lengths"] = self.ages[ids]
        if self.late is not None and self.steps >= self.late:
            rank = int(os.environ.get("RANK", "0"))
            log[f"Late/{rank}"] = 7 + rank
        self.extras["log"], self.ages[ids] = log, 0

    @uncounted
    def reset(self, env_ids=None, *, seed=None, options=None):
        ids = slice(None) if env_ids is None else env_ids
        self.restart(ids)
        if hasattr(self.cfg, "auto_reset"):
            self._manual_reset_pending[ids] = False
        return self.observe(), self.extras

    def step(self, action):
        """As mjlab does, it first asks whether a reset is due. That read is counted."""
        if hasattr(self.cfg, "auto_reset") and torch.any(self._manual_reset_pending):
            raise RuntimeError("an env that has ended was not reset")
        return self.advance()

    @uncounted
    def advance(self):
        self.tallies.append(npu.counts.copy())
        self.ages += 1
        self.steps += 1
        time_outs = self.ages >= self.limits
        ids = time_outs.nonzero()[:, 0]
        if hasattr(self.cfg, "auto_reset"):
            self.extras["log"] = {}
            if len(ids):
                self._manual_reset_pending[ids] = True
        elif len(ids):
            self.extras["final_obs"] = self.observe()
            self.restart(ids)
        self.extras["log"].update(self.each_step(self.steps))
        self.extras |= {"speed": 2 * self.limits, "gravity": 9.5}
        reward = torch.ones_like(self.ages)
        return self.observe(), reward, torch.zeros_like(time_outs), time_outs, self.extras


def make(num_envs, device, late_by_rank=None, **kwargs):
    if late_by_rank:
        kwargs["late"] = late_by_rank[int(os.environ["RANK"])]
    return Chatty(num_envs, device, **kwargs)
