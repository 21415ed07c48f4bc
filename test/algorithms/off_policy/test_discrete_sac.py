"""SAC on discrete actions, against numbers from paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import Toy, box, exported, learnt, rows, run, toy, until_return

from torchrl_ext import load_policy, make_env, train
from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
MASKED = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(5))
PAIR = spaces.MultiDiscrete([2, 3])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def see(env):
    """The second action's last option is ruled out at every other step."""
    return {"x": np.float32([env.t % 2]), "action_mask": np.int8([1, 1, 1, 1, env.t % 2])}


def pay(env, action):
    assert env.last["action_mask"][2 + action[1]]
    return float(action.sum())


def masked_env():
    return Toy(obs=MASKED, act=PAIR, see=see, pay=pay)


def updated(fuse=False, **config):
    torch.manual_seed(0)
    env = make_env(f"py:{__file__}:masked_env", 2, seed=0)
    config = SACConfig(buffer_frames=99, n_step=2, gamma=0.5, **config)
    algorithm = SAC.for_run(
        env, config, ModelConfig(hidden=[]), Ranks(CPU), total_updates=1, fuse=fuse
    )
    algorithm.learn_from(ResumableCollector(env, algorithm.policy, CPU, 8, fuse=False).rollout(), 0)
    return algorithm


def test_the_losses_keep_to_the_masks_of_both_states():
    algorithm, reports = updated(batch_size=2, alpha_init=2.0), []
    list(algorithm.replay.loads(1))
    data, loss = algorithm.draw(), algorithm.loss
    algorithm.optimizers["all"].weights[:-1] = 0  # So the policy is uniform, and each value 0.
    for key, tensor in loss.target_qvalue_network_params.items(True, True):
        tensor.data[:] = torch.arange(6.0) if key[-1] == "bias" else 0
    data["allowed"] = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]]).bool()
    data["next", "allowed"] = torch.tensor([[0, 1, 0, 0, 1], [1, 1, 1, 1, 0]]).bool()
    data[STEPS], data[WEIGHT] = torch.tensor([[1.0], [2]]), torch.tensor([1, 0.25])
    data["next", "reward"][:], data["next", "terminated"][:] = 1, False
    # Option 5 is left in the first next state, and options 0, 1, 3 and 4 in the second.
    targets = torch.tensor([1 + 5 / 2, 1 + (2 + 2 * math.log(4)) / 4])
    entropy = 0.8 * math.log(6) + 0.2 * math.log(2)
    terms = loss(data.copy())
    expected = {
        "loss_qvalue": 2 * (0.8 * targets[0] ** 2 + 0.2 * targets[1] ** 2).item(),
        "loss_actor": -2 * entropy,
        "loss_alpha": math.log(2) * (entropy - entropy / 2),
    }
    assert {name: terms[name].item() for name in expected} == pytest.approx(expected, rel=1e-5)
    algorithm.draw, algorithm.reader.report = data.copy, reports.append
    with torch.no_grad():
        algorithm.learn()
    torch.testing.assert_close(reports, [targets])


def test_fused_updates_equal_plain_ones():
    fused, plain = (updated(fuse, batch_size=8, random_frames=1, lr=0.01) for fuse in (True, False))
    assert fused.update_plan().compiled and fused.optimizers["all"].steps == 16
    torch.testing.assert_close(*(each.state_dict()["weights"] for each in (fused, plain)))


def test_a_masked_policy_is_learnt_deployed_and_handed_on():
    settings = {
        "algo.lr": 0.03,
        "algo.gamma": 0.1,
        "algo.alpha_init": 0.4,
        "algo.updates_per_frame": 0.5,
    }
    settings |= {"algo.batch_size": 32, "total_frames": 400, "run_dir": "first"}
    summary = run(masked_env, settings, "sac")
    assert summary["eval_return"] == 2 + 3 + 2 + 3 + 2
    entropy = np.mean([float(row["entropy"]) for row in rows(summary)[-8:]])
    assert entropy == pytest.approx((0.6 * math.log(4) + 0.4 * math.log(6)) / 2, abs=0.15)

    seen = {"x": torch.zeros(500, 1), "action_mask": torch.tensor([[1, 1, 1, 1, 0]] * 500).char()}
    policy = load_policy("first", trust=True)
    assert policy(seen).unique(dim=0).tolist() == [[1, 1]]
    drawn = policy(seen, sample=True)
    assert drawn[:, 1].max() == 1 and 0.5 < (drawn == 1).all(1).float().mean() < 0.95
    assert exported(summary)(seen).unique(dim=0).tolist() == [[1, 1]]

    later = run(masked_env, {"init_from": "first", "algo.lr": 1e-9}, "sac")
    assert later["eval_return"] == 12
    torch.testing.assert_close(
        *(learnt(x["run_dir"])[1]["weights"]["all"] for x in (summary, later))
    )
    taught = {"algo.teacher": "first", "algo.lr": 0.05, "total_frames": 160}
    assert run(masked_env, taught, "distill")["eval_return"] == 12


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (PAIR, {"algo.atoms": 11}, "are for continuous actions"),
        (PAIR, {"model.action_range": 1}, "are for continuous actions"),
        (PAIR, {"algo.target_entropy": -1}, "between 0 and 1.79"),
        (PAIR, {"algo.target_entropy": 2}, "between 0 and 1.79"),
        (spaces.MultiBinary(13), {}, "at most 4,096 combinations.*Use ppo"),
        (spaces.Dict(a=PAIR, b=box(1)), {}, "use ppo"),
    ],
)
def test_what_cannot_work_is_refused(actions, settings, message):
    with pytest.raises(UsageError, match=message):
        run(toy(act=actions), settings, "sac")


@pytest.mark.slow
def test_the_preset_solves_cartpole():
    settings = {"run_dir": "run", "device": "cpu", **until_return(450, 5000)}
    assert train("sac/cartpole", settings)["eval_return"] >= 450
