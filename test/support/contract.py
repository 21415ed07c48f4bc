"""What every adapter promises. A test class gives the cases, as a `case` fixture."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import Collector
from torchrl.envs import StepCounter
from torchrl.envs.utils import check_env_specs

from support.compare import assert_same
from torchrl_ext import SyncDataCollector

ENVS, STEPS = 3, 30


class Case(NamedTuple):
    """A cart-pole that falls within `limit` steps if it is pushed one way, but not if left alone.

    `make(num_envs, seed)` builds it. `fallen` and `fresh` judge observations, and `moved` says
    whether a pair of them is one step apart.
    """

    make: Callable
    limit: int
    fallen: Callable
    fresh: Callable
    moved: Callable
    key: str = "observation"


def classic(make, limit=12):
    """For the layout and the limits of Gymnasium's CartPole."""
    return Case(
        make,
        limit,
        fallen=lambda seen: seen[..., 2].abs() > 0.2094,
        fresh=lambda seen: (seen.abs() <= 0.05).all(-1),
        moved=lambda now, then: (then[..., 0] - now[..., 0] - 0.02 * now[..., 1]).abs() < 1e-5,
    )


class Pusher(TensorDictModuleBase):
    """Env 0 is pushed one way until it falls. The others are pushed back and forth."""

    def __init__(self, spec):
        super().__init__()
        self.in_keys, self.out_keys = [], ["action"]
        self.like, self.turn = spec.zero(), torch.zeros(len(spec.zero()))
        self.flip = (torch.arange(len(self.turn)) > 0).float()

    def forward(self, tensordict):
        self.turn = (self.turn + self.flip) % 2
        side = 1 - 2 * self.turn if self.like.is_floating_point() else 1 - self.turn
        return tensordict.set("action", side.to(self.like.dtype).view(self.like.shape))


def collect(case, cls=SyncDataCollector, seed=0, transform=None, **options):
    env = case.make(ENVS, seed)
    policy = Pusher(env.action_spec)
    env = env.append_transform(transform) if transform else env
    options |= {"trust_policy": True, "auto_register_policy_transforms": False}
    collector = cls(env, policy, frames_per_batch=ENVS * STEPS, **options)
    batches = [batch for _, batch in zip(range(2), collector, strict=False)]
    path = collector.plan.path if cls is SyncDataCollector else None
    collector.shutdown()
    assert env.is_closed and path in (None, "split")
    return torch.cat(batches, 1)


class Contract:
    def test_specs_hold(self, case):
        with closing(case.make(ENVS, 0)) as env:
            check_env_specs(env, break_when_any_done=False)
            assert env.batch_size == (ENVS,) and env.device == torch.device("cpu")
        env.close()

    def test_episodes_are_whole_and_equal_stocks(self, case):
        data = collect(case, fuse=True)
        assert_same(data, collect(case, Collector), 1e-5)
        now, then = data[case.key], data["next", case.key]
        done, terminated, truncated = (
            data["next", name][..., 0] for name in ("done", "terminated", "truncated")
        )
        assert terminated[0].sum() >= 2 and (truncated & ~terminated).sum() >= 2
        assert torch.equal(done, terminated | truncated)
        assert case.moved(now, then).all(), "a reset was stored as a transition"
        assert torch.equal(case.fallen(then), terminated), "a final observation is not the true one"
        assert case.fresh(now[:, 1:][done[:, :-1]]).all()
        assert torch.equal(now[:, 1:][~done[:, :-1]], then[:, :-1][~done[:, :-1]])
        lengths = data["collector", "traj_ids"].flatten().bincount()
        assert (lengths[data["collector", "traj_ids"][truncated]] == case.limit).all()

    def test_a_seed_reproduces_and_envs_differ(self, case):
        with closing(case.make(ENVS, 0)) as env:

            def rollout(seed):
                env.set_seed(seed)
                policy = Pusher(env.action_spec)
                return env.rollout(STEPS, policy, break_when_any_done=False)[case.key]

            first, other, again = rollout(1), rollout(2), rollout(1)
        assert torch.equal(first, again)
        assert len(torch.cat([first[:, 0], other[:, 0]]).unique(dim=0)) == 2 * ENVS

    def test_a_transform_resets_some_envs_alone(self, case):
        data = collect(case, transform=StepCounter(case.limit - 1), fuse=True)
        done = data["next", "done"][:, :-1, 0]
        assert (done.any(0) & ~done.all(0)).any()
        assert case.moved(data[case.key], data["next", case.key]).all()
        assert case.fresh(data[case.key][:, 1:][done]).all()
