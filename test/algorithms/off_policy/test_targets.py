"""n-step returns and distributional critics, against numbers from paper."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import held, until_return

from torchrl_ext import make_env, train
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.off_policy.distributional import Support
from torchrl_ext.algorithms.replay.n_step import STEPS, NStep
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def summed(ends, steps, cuts):
    """Two like envs whose step t pays 2**t. `ends` has "." for none, "L" for a limit, or "T"."""
    times = torch.arange(len(ends))[:, None]
    frames = {"now.x": times, "next.x": times + 1, "reward": 2.0**times}
    frames["done"] = torch.tensor([[end != "."] for end in ends])
    frames["terminated"] = torch.tensor([[end == "T"] for end in ends])
    config = SACConfig(n_step=steps, gamma=0.5)
    n_step = NStep({name: value[0] for name, value in frames.items()}, 2, config, CPU.torch)
    found = []
    for part in times[:, 0].split(cuts):
        out = n_step({name: value[part].repeat(2, 1) for name, value in frames.items()})
        columns = [out[name].float() for name in ("now.x", "reward", STEPS, "next.x", "terminated")]
        first, second = torch.cat(columns, 1).unflatten(0, (2, -1)).tolist()
        assert first == second
        found += first
    return found


def test_sums_stop_at_a_time_limit_and_at_a_termination():
    assert summed("...L.T..", 3, 8) == [
        [0, 1 + 1 + 1, 3, 3, 0],
        [1, 2 + 2 + 2, 3, 4, 0],
        [2, 4 + 4, 2, 4, 0],
        [3, 8, 1, 4, 0],
        [4, 16 + 16, 2, 6, 1],
        [5, 32, 1, 6, 1],
    ]


@given(st.text("..LT", min_size=1, max_size=12), st.integers(2, 5), st.integers(1, 4))
def test_the_ends_of_batches_change_no_sum(ends, steps, cuts):
    assert summed(ends, steps, cuts) == summed(ends, steps, len(ends))


def constant(parameters, bias):
    """Make linear networks give the same for every input."""
    for key, tensor in parameters.items(True, True):
        if key[-1] in ("weight", "bias"):
            tensor.data[:] = torch.tensor(bias) if key[-1] == "bias" else 0


def filled(name, **settings):
    settings |= {"gamma": 0.5, "n_step": 2, "batch_size": 50, "random_frames": 1e6}
    config = load_config(name, [("algo", settings), ("model.hidden", [])])
    env = make_env("torch:CartPole" if name == "dqn" else "torch:Pendulum", 2, max_episode_steps=3)
    algorithm = ALGORITHMS[name].for_run(
        env, config.algo, config.model, Ranks(CPU), total_updates=1
    )
    batch = ResumableCollector(env, algorithm.policy, CPU, 4, fuse=False).rollout()
    batch["next", "reward"][:] = 1
    algorithm.learn_from(batch, 0)
    assert held(algorithm.replay)["reward"].flatten().tolist() == [1.5, 1.5, 1] * 2
    list(algorithm.replay.loads(1))
    return algorithm, algorithm.draw()


@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
def test_the_losses_discount_by_the_number_of_steps(name):
    algorithm, data = filled(name, **({"alpha_init": 1e-12} if name == "sac" else {}))
    loss, network = algorithm.loss, "value" if name == "dqn" else "qvalue"
    constant(getattr(loss, f"{network}_network_params"), 0.0)
    constant(getattr(loss, f"target_{network}_network_params"), 8.0)
    targets = torch.where(data[STEPS] == 2, 1.5 + 8 / 4, 1 + 8 / 2)
    expected = targets.square().mean() * (1 if name == "dqn" else 2)
    assert loss(data)["loss" if name == "dqn" else "loss_qvalue"].item() == pytest.approx(expected)


def weighted_update(algorithm, data):
    """One update's value loss and reported errors, with a weight of 1 for 2 steps, or else 0.25."""
    data[WEIGHT], reports = torch.where(data[STEPS][:, 0] == 2, 1.0, 0.25), []
    algorithm.draw, algorithm.reader.report = data.copy, reports.append
    for optimizer in algorithm.optimizers.values():
        optimizer.lr.zero_()
    with torch.no_grad():
        loss = algorithm.learn()[0].item()
    assert len(reports) == algorithm.group and not reports[0].requires_grad
    return loss, reports[-1]


@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
def test_frames_count_by_their_weights_and_report_absolute_errors(name):
    algorithm, data = filled(name, **({"alpha_init": 1e-12} if name == "sac" else {}))
    network = "value" if name == "dqn" else "qvalue"
    constant(getattr(algorithm.loss, f"{network}_network_params"), 10.0)
    constant(getattr(algorithm.loss, f"target_{network}_network_params"), 8.0)
    loss, errors = weighted_update(algorithm, data)
    expected = 10 - torch.where(data[STEPS][:, 0] == 2, 1.5 + 8 / 4, 1 + 8 / 2)
    torch.testing.assert_close(errors, expected)
    mean = (data[WEIGHT] * expected.square()).sum().item() / data[WEIGHT].sum().item()
    assert loss == pytest.approx(mean * (1 if name == "dqn" else 2))


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_atoms_count_by_their_weights_and_report_the_error_of_the_mean(name):
    more = {"alpha_init": 1e-12} if name == "sac" else {}
    algorithm, data = filled(name, atoms=3, value_range=[0, 4], **more)
    constant(algorithm.loss.qvalue_network_params, [0, math.log(2), math.log(5)])
    constant(algorithm.loss.target_qvalue_network_params, [0, 0, 99])
    long = data[STEPS][:, 0] == 2
    data["next", "reward"][:, 0] = torch.where(long, 1.0, 2.0)  # So the returns are 2 and 4.
    loss, errors = weighted_update(algorithm, data)
    torch.testing.assert_close(errors, torch.ones(50))  # The critics' mean is 3.
    each = -2 * torch.where(long, 2 / 8, 5 / 8).log()
    assert loss == pytest.approx(((data[WEIGHT] * each).sum() / data[WEIGHT].sum()).item())


def test_a_return_is_shared_between_its_nearest_atoms():
    support = Support(SACConfig(atoms=3))
    support.place(0, 4)
    returns, chances = torch.tensor([[-1, 2.5, 4], [2, 2, 9]]), torch.tensor([[0.2, 0.4, 0.4]] * 2)
    expected = torch.tensor([[0.2, 0.3, 0.5], [0, 0.6, 0.4]])
    torch.testing.assert_close(support.project(returns, chances), expected)


@pytest.mark.parametrize("terminated", [False, True])
def test_the_target_is_the_distribution_of_the_lower_critic(terminated):
    algorithm, data = filled("td3", atoms=3, value_range=[0, 4])
    constant(algorithm.loss.qvalue_network_params, [0, math.log(2), math.log(5)])
    constant(algorithm.loss.target_qvalue_network_params, [[0, 0, 99], [0, 99, 0]])
    data[STEPS][:], data["next", "reward"][:], data["next", "terminated"][:] = 2, 1, terminated
    loss, values = algorithm._value_loss(data)
    # The lower one is sure of 2. So the return is 1 + 2 / 4, or after a termination 1.
    share = 0.5 if terminated else 0.75
    assert loss.item() == pytest.approx(
        -2 * (share * math.log(2 / 8) + (1 - share) * math.log(1 / 8))
    )
    assert values.mean().item() == pytest.approx((2 * 2 + 5 * 4) / 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["td3", "sac"])
def test_the_preset_for_many_envs_solves_the_pendulum(name, tmp_path):
    settings = {"run_dir": tmp_path, "device": "cpu", **until_return(-220, 100_000)}
    assert train(f"{name}/many_envs", settings)["eval_return"] >= -220
