import json
import math
import re

import pytest
import torch
from support.contract import Case, Contract
from support.docs import run_docstring
from support.launch import ROOT, finish, torchrun

from torchrl_ext import SyncDataCollector, make_env, train

pytestmark = [pytest.mark.extra("newton"), pytest.mark.filterwarnings("error:torchrl_ext")]


class TestNewton(Contract):
    @pytest.fixture
    def case(self):
        return Case(
            lambda n, seed: make_env("newton:CartPole", n, seed=seed, max_episode_steps=20),
            limit=20,
            fallen=lambda seen: seen[..., 1].abs() > math.radians(12),
            fresh=lambda seen: (seen.abs() <= 0.05).all(-1),
            moved=lambda now, then: (then[..., 0] - now[..., 0] - 0.02 * then[..., 2]).abs() < 2e-3,
        )


def test_state_is_shared_and_the_graph_equals_plain_steps():
    captured, plain = (make_env("newton:Ant", 2, seed=0) for _ in range(2))
    assert captured.joint_q.data_ptr() == captured.state.joint_q.ptr
    data, _ = captured.reset(), plain.reset()
    for _ in range(25):
        plain.act(captured.rand_action(data)["action"])
        plain._simulate()
        data = captured.step(data)["next"]
        torch.testing.assert_close(captured.joint_q, plain.joint_q)
    assert (captured.joint_q[:, 2] > 0.2).all(), "it fell through the ground"


@pytest.mark.parametrize("fuse", [False, True])
def test_a_reset_leaves_the_observations_of_the_other_worlds(fuse):
    from torchrl_ext.envs.newton.tasks import CartPole

    class Noisy(CartPole):
        def observe(self):
            return self.joint_q + torch.rand(self.joint_q.shape, generator=self.generator)

    collector = SyncDataCollector(Noisy(4), frames_per_batch=400, total_frames=400, fuse=fuse)
    collector.set_seed(0)
    assert collector.plan.path == ("split" if fuse else "stock")
    (batch,) = collector
    done = batch["next", "done"][:, :-1, 0]
    kept = (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1]).all(-1)
    assert (done.any(0) & ~done.all(0)).any() and torch.equal(kept, ~done)


def test_a_users_task_is_a_factory(tmp_path):
    (path := tmp_path / "task.py").write_text(
        "from torchrl_ext.envs.newton.tasks import CartPole\n"
        "class Groups(CartPole):\n"
        "    substeps = 3\n"
        "    def observe(self): return {'policy': self.joint_q, 'critic': self.joint_qd}\n"
    )
    env = make_env(f"py:{path}:Groups", 2, seed=0, info_keys=["x_position"])
    data = env.rollout(3)["next"]
    assert torch.equal(data["info", "x_position"], data["policy"][..., :1])
    assert torch.equal(data["critic"][:, -1], env.joint_qd) and env.joint_qd.abs().max() > 0.05


def test_the_example_of_the_docstring():
    from torchrl_ext.envs.newton import NewtonEnv

    run_docstring(NewtonEnv)


def test_the_task_in_the_docs_swings(tmp_path):
    page = (ROOT / "docs" / "envs.md").read_text()
    example = re.search(r"```py\n(import newton.*?)```", page, re.DOTALL)[1]
    (path := tmp_path / "task.py").write_text(example)
    env = make_env(f"py:{path}:Swing", 2)
    data = env.rollout(40, lambda _: torch.tensor([[0.0], [1.0]]))
    resting, pushed = data["next", "reward"].amax((1, 2))
    assert resting == pytest.approx(-1) and -0.95 < pushed < 0.5


@pytest.mark.parametrize("ranks", [1, 2])
def test_ppo_learns_the_cartpole(tmp_path, ranks):
    settings = {"env.name": "newton:CartPole", "run_dir": tmp_path, "device": "cpu"}
    if ranks == 1:
        train("ppo/cartpole", settings)
    else:
        words = (f"{name}={value}" for name, value in settings.items())
        finish(torchrun(tmp_path, "-m", "torchrl_ext", "train", "ppo/cartpole", *words))
    # Most seeds reach 500, and a slow one on two ranks 290.
    assert json.loads((tmp_path / "summary.json").read_text())["eval_return"] >= 200
