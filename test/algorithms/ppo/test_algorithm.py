"""PPO against TorchRL's GAE and loss, against torch's Adam, and fused against plain."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.envs import Drift
from support.tasks import Picture
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_ext import make_env, resolve_device, wrap_env
from torchrl_ext.algorithms.adam import EPSILON, FlatAdam
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.returns import advantages, running_sums
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.distributed import Ranks
from torchrl_ext.modules.normalizer import Normalizer

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
CPU = resolve_device("cpu")


def set_up(env, fuse=False, model=None, steps=20, **config):
    torch.manual_seed(0)
    model = ModelConfig(hidden=[16], **(model or {}))
    ppo = PPO.for_run(env, PPOConfig(**config), model, Ranks(CPU), total_updates=1, fuse=fuse)
    return ppo, ResumableCollector(env, ppo.policy, CPU, steps, fuse=False)


def short(name):
    return make_env(f"torch:{name}", 6, seed=0, max_episode_steps=13)


@pytest.mark.parametrize("name", ["CartPole", "Pendulum"])
@pytest.mark.parametrize("value_clip", [None, 0.05])
def test_advantages_and_loss_equal_torchrls(name, value_clip):
    options = {"normalize_rewards": False, "normalize_advantages": False, "value_clip": value_clip}
    ppo, collector = set_up(
        short(name), model={"normalize_observations": False}, entropy_coef=0.1, **options
    )
    agent, batch = ppo.agent, collector.rollout()
    assert (batch["next", "truncated"] & ~batch["next", "terminated"]).any()
    with torch.no_grad():
        ppo._preparation.begin(batch)
        data = ppo._minibatches.data
        batch["state_value"] = batch["value"][..., None]
        batch["next", "state_value"] = agent.critic(
            {"observation": batch["next", "observation"].flatten(0, 1)}, None
        )[0].view(6, 20, 1)
        GAE(gamma=0.99, lmbda=0.95, value_network=None)(batch)
        ppo.optimizer.weights += 0.3 * torch.randn_like(ppo.optimizer.weights)
    torch.testing.assert_close(
        data["advantage"], batch["advantage"].flatten(), atol=1e-4, rtol=1e-5
    )

    def distribution(outputs):
        if name == "CartPole":
            return torch.distributions.Independent(
                torch.distributions.Categorical(logits=outputs[:, None]), 1
            )
        return torch.distributions.Independent(
            torch.distributions.Normal(outputs, agent.head.log_std.exp()), 1
        )

    actor = ProbabilisticActor(
        TensorDictModule(
            lambda x: agent.actor({"observation": x}, None)[0], ["observation"], ["outputs"]
        ),
        in_keys=["outputs"],
        distribution_class=distribution,
        return_log_prob=True,
    )
    critic = TensorDictModule(
        lambda x: agent.critic({"observation": x}, None)[0], ["observation"], ["state_value"]
    )
    reference = ClipPPOLoss(
        actor,
        critic,
        entropy_coeff=0.1,
        critic_coeff=0.5,
        loss_critic_type="l2",
        clip_value=value_clip,
        functional=False,
    )
    flat = batch.reshape(-1)
    losses = reference(flat.update({"action": flat["sample"], "action_log_prob": flat["log_prob"]}))
    expected = losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
    loss, (_, clip_fraction, *_) = ppo._loss(data)
    assert clip_fraction > 0
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        ppo.optimizer.gradients(loss), ppo.optimizer.gradients(expected), atol=1e-4, rtol=1e-4
    )


@given(st.integers(1, 40), st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_sums_equal_a_plain_loop_and_never_cross_an_end(steps, seed, gamma, gae_lambda):
    torch.manual_seed(seed)
    reward, value, following = torch.randn(3, 2, steps)
    done = torch.rand(2, steps) < 0.2
    terminated = done & (torch.rand(2, steps) < 0.5)
    carried = torch.ones(2)
    sums = running_sums(reward, done, carried, gamma)
    gae = advantages(reward, value, following, terminated, done, gamma, gae_lambda)
    total, later = torch.ones(2), torch.zeros(2)
    for t, u in zip(range(steps), reversed(range(steps)), strict=True):
        total = gamma * total + reward[:, t]
        torch.testing.assert_close(sums[:, t], total)
        total = total * ~done[:, t]
        error = reward[:, u] + gamma * following[:, u] * ~terminated[:, u] - value[:, u]
        later = error + gamma * gae_lambda * later * ~done[:, u]
        torch.testing.assert_close(gae[:, u], later)
    torch.testing.assert_close(carried, total)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_the_normaliser_holds_the_moments_of_all_that_it_has_seen(sizes):
    parts, normalizer = [torch.randn(size, 3) * 5 + 1000 for size in [2, *sizes]], Normalizer((3,))
    for part in parts:
        normalizer.update(part, Ranks(CPU))
    everything = torch.cat(parts).double()
    torch.testing.assert_close(normalizer.mean, everything.mean(0).float())
    torch.testing.assert_close(
        1 / normalizer.scale, everything.std(0, correction=0).float(), rtol=1e-3, atol=1e-3
    )


def test_flat_adam_equals_torchs():
    ours = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    flat, adam = (
        FlatAdam(ours.parameters(), 0.01, 0.5),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=EPSILON),
    )
    for x in torch.randn(20, 8, 3):
        flat.step(torch.cat(flat.gradients(ours(x).square().mean())))
        adam.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def pictures():
    return wrap_env([Picture() for _ in range(4)], seed=0)


def recurrent_env():
    return TransformedEnv(short("CartPole"), InitTracker())


@pytest.mark.parametrize(
    ("env", "model", "config"),
    [
        (lambda: short("CartPole"), {"activation": "relu"}, {"entropy_coef": 0.01}),
        (
            lambda: short("Pendulum"),
            {"activation": "elu"},
            {"lr_schedule": "adaptive", "value_clip": 0.2},
        ),
        (recurrent_env, {"recurrent": "gru", "recurrent_size": 16}, {}),
        (pictures, {"shared_cnn": True}, {}),
    ],
)
def test_the_fused_update_equals_the_plain_one(env, model, config):
    results = []
    for fuse in (False, True):
        ppo, collector = set_up(env(), fuse, model, steps=5, epochs=2, minibatches=2, **config)
        metrics = [ppo.learn_from(collector.rollout(), 0.1 * i) for i in range(3)]
        results.append((metrics, ppo.state_dict()))
        assert ppo._updates.fused == fuse
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cell", [None, "gru", "lstm"])
def test_the_first_minibatch_has_a_ratio_of_one(cell):
    ppo, collector = set_up(
        recurrent_env(), model={"recurrent": cell}, epochs=1, minibatches=1, lr=0.02
    )
    for _ in range(3):
        metrics = ppo.learn_from(collector.rollout(), 0)
        assert abs(metrics["kl"]) < 1e-7 and metrics["clip_fraction"] == 0


@pytest.mark.parametrize(("target", "rises"), [(1e-9, False), (10.0, True)])
def test_the_adaptive_rate_follows_the_kl(target, rises):
    ppo, collector = set_up(short("Pendulum"), lr_schedule="adaptive", target_kl=target)
    assert ppo.learn_from(collector.rollout(), 0)["lr"] == pytest.approx(1e-2 if rises else 1e-5)


@pytest.mark.parametrize(("minibatches", "factor"), [(1, 1), (2, 1.5)])
def test_the_kl_before_the_first_step_does_not_raise_the_rate(minibatches, factor):
    settings = {"lr_schedule": "adaptive", "target_kl": 10.0, "epochs": 1, "lr": 1e-3}
    ppo, collector = set_up(short("Pendulum"), minibatches=minibatches, **settings)
    batch = collector.rollout()
    ppo.optimizer.weights += 1e-3  # As rounding might, only more.
    assert ppo.learn_from(batch, 0)["lr"] == pytest.approx(1e-3 * factor)


@pytest.mark.parametrize(("epsilon", "step"), [(1e-5, 0.5), (1e-8, 1 / 1.001)])
def test_adams_epsilon_damps_a_small_gradient(epsilon, step):
    optimizer = set_up(short("Pendulum"), lr=1.0, adam_eps=epsilon)[0].optimizer
    optimizer.weights.zero_()
    optimizer.step(torch.full_like(optimizer.weights, 1e-5))
    assert optimizer.weights[0].item() == pytest.approx(-step, rel=1e-4)


def test_early_stopping_skips_the_remaining_epochs():
    ppo, collector = set_up(short("Pendulum"), stop_kl=1e-9, minibatches=4)
    assert ppo.learn_from(collector.rollout(), 0)["updates"] == 4


class NoFinalObservation(Drift):
    def _step(self, tensordict):
        data = super()._step(tensordict)
        hidden = data["observation"].masked_fill(data["done"], torch.nan)
        return data.update(
            TensorDict(observation=hidden, terminated=torch.zeros_like(data["done"]))
        )


def test_advantages_are_finite_without_a_final_observation():
    ppo, collector = set_up(NoFinalObservation())
    batch = collector.rollout()
    assert batch["next", "observation"].isnan().any()
    with torch.no_grad():
        ppo._preparation.begin(batch)
    assert ppo._minibatches.data["advantage"].isfinite().all()
