"""What PPO can be given: each against numbers from paper, and on a task that needs it."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.methods import Corridor, asymmetry, mirror_cartpole, mirror_pendulum
from support.runs import Toy, rows, run, toy, weights

from torchrl_ext import UsageError, load_policy, make_env, train
from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.ppo.curiosity import weight_at
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.ppo import RNDConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.envs.first_lengths import randomize_first_lengths
from torchrl_ext.modules.weights import load_weights, save_weights

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ppo_with(settings, name="Pendulum"):
    config = load_config("ppo", {"model.normalize_observations": False, **settings}.items())
    env = make_env(f"torch:{name}", 2, seed=0)
    return PPO.for_run(env, config.algo, config.model, Ranks(CPU), total_updates=1, fuse=False), env


def test_the_critic_has_a_size_of_its_own():
    learnt = weights(run(Toy, {"model.critic_hidden": [5, 4]}))
    assert [
        len(learnt[f"{n}.bias"]) for n in ("actor.layers.0", "critic.layers.0", "critic.layers.2")
    ] == [8, 5, 4]


def test_actions_are_stretched_then_scaled_and_then_clipped():
    ppo, _ = ppo_with({"model.action_scale": 0.25, "model.action_range": [-1, 0.75]})
    actions = ppo.agent.head.action(torch.tensor([[-3.0], [1.0], [2.0]]))["action"]
    assert actions.flatten().tolist() == [-1, 0.5, 0.75]
    with pytest.raises(UsageError, match="outside the env's actions"):
        ppo_with({"model.action_range": [3, 4]})


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_unbounded_actions_need_a_range_and_then_span_it(algo):
    taken = []
    env = toy(act=UNBOUNDED, pay=lambda env, action: taken.append(action[0]) or 0.0)
    with pytest.raises(UsageError, match="model.action_range=1"):
        run(env, algo=algo)
    run(env, {"model.action_range": [2, 6]}, algo)
    assert 2 <= min(taken) < 3 and 5 < max(taken) <= 6


def test_a_deviation_for_each_state():
    head = ppo_with({"model.state_dependent_std": True, "model.log_std_init": -1})[0].agent.head
    outputs, samples = torch.tensor([[0.5, 1.0], [0.0, 0.0]]), torch.tensor([[1.5], [0.0]])
    constant = 0.5 * math.log(2 * math.pi)
    assert head.log_prob(outputs, samples).tolist() == pytest.approx(
        [-0.5 - constant, 1 - constant]
    )
    assert head.entropy(outputs).item() == pytest.approx(-0.5 + 0.5 + constant)
    drawn = head.sample(outputs.repeat(5000, 1)).view(-1, 2)
    assert drawn.std(0).tolist() == pytest.approx([1, math.exp(-1)], rel=0.05)


@pytest.mark.parametrize("std", [0.5, -0.5])
def test_a_scalar_deviation_is_learnt_as_itself_on_either_side_of_zero(std):
    settings = {"model.std_type": "scalar", "model.log_std_init": math.log(0.5)}
    head = ppo_with(settings)[0].agent.head
    assert head.std.item() == pytest.approx(0.5)
    head.std.data.fill_(std)
    log_prob = head.log_prob(torch.zeros(1, 1), torch.ones(1, 1))
    assert log_prob.item() == pytest.approx(-2 + math.log(2) - 0.5 * math.log(2 * math.pi))
    assert torch.autograd.grad(log_prob, head.std)[0].item() == pytest.approx(1 / std**3 - 1 / std)


@pytest.mark.parametrize("types", [("log", "scalar"), ("scalar", "log")])
def test_a_deviation_carries_over_to_the_other_type(types):
    first = ppo_with({"model.std_type": types[0], "model.log_std_init": -1})[0].agent
    second = ppo_with({"model.std_type": types[1]})[0].agent
    load_weights(second, save_weights(first), first.observations.inputs, "They do not fit")
    assert second.head.learnt_log_std().item() == pytest.approx(-1)


def test_uniform_first_weights_span_what_torchs_do():
    body = ppo_with({"model.init": "uniform"})[0].agent.actor.body
    for values in (body[2].weight, body[2].bias, body[4].weight):
        assert 0.1 < values.abs().max() <= 64**-0.5


def test_each_network_is_clipped_by_its_own_norm():
    optimizer = FlatAdam([torch.nn.Parameter(torch.zeros(4))], 0.1, 1.0, apart=2)
    optimizer.step(torch.tensor([0.3, 0.4, 30, 40]))
    assert (10 * optimizer.mean).tolist() == pytest.approx([0.3, 0.4, 0.6, 0.8])


@torch.no_grad()
def test_new_statistics_of_the_values_leave_the_values_as_they_were():
    ppo, _ = ppo_with({"algo.normalize_values": True})
    seen, extension = {"observation": torch.randn(5, 3)}, ppo.extensions["value_scale"]
    before = ppo.agent.critic(seen, None)[0]
    extension.prepare({"target": torch.tensor([10.0, 18.0])})
    torch.testing.assert_close(ppo.agent.critic(seen, None)[0], before)
    torch.testing.assert_close(ppo.agent.critic.body[:-1](seen["observation"]), (before - 14) / 4)
    extension.adjust(terms := {"value_loss": torch.tensor(32.0)}, {}, None)
    assert terms["value_loss"].item() == pytest.approx(2)


def test_only_normalised_values_reach_large_returns_in_a_short_run():
    env = toy(see=lambda env: np.full(3, env.t / 5), pay=lambda env, action: 1000.0)
    settings = {"algo.normalize_rewards": False, "total_frames": 800, "algo.lr": 0.01}
    plain, scaled = (run(env, {**settings, "algo.normalize_values": on}) for on in (False, True))
    assert float(rows(plain)[-1]["explained_variance"]) < 0.1
    assert float(rows(scaled)[-1]["explained_variance"]) > 0.9


@pytest.mark.parametrize("name", ["torch:Pendulum", "gym:Pendulum-v1", "mujoco:Swimmer"])
def test_first_episodes_end_at_any_time_and_later_ones_at_the_limit(name):
    env = make_env(name, 100, seed=0, max_episode_steps=8)
    first = env.reset()
    randomize_first_lengths(env)
    ends = env.rollout(16, tensordict=first, auto_reset=False, break_when_any_done=False)[
        "next", "done"
    ]
    steps = ends[..., 0].nonzero()[:, 1].view(100, 2)
    assert set(steps[:, 0].tolist()) == set(range(8)) and (steps.diff() == 8).all()


def test_an_env_without_a_time_limit_is_named():
    with pytest.raises(UsageError, match="no time limit.*Toy"):
        run(Toy, {"env.random_first_lengths": True})


@pytest.mark.parametrize("augment", [False, True])
def test_mirrored_frames_and_the_loss_on_their_actions(augment):
    symmetry = {"mirror": mirror_pendulum, "augment": augment, "loss_coef": 3}
    ppo, _ = ppo_with({"algo.symmetry": symmetry, "model.hidden": []})
    (layer,), extension = ppo.agent.actor.body, ppo.extensions["symmetry"]
    layer.weight.data[:] = torch.tensor([0.5, 1, 1])
    seen = torch.tensor([[1.0, 2, 3], [2, 0, 1]])
    data = {("observation", "observation"): seen, "sample": seen[:, :1], "advantage": seen[:, 1]}
    frames = extension.augmented(data)
    if augment:
        assert frames["observation", "observation"][2:].tolist() == [[1, -2, -3], [2, 0, -1]]
        assert frames["sample"].flatten().tolist() == [1, 2, -1, -2]
        assert frames["advantage"].tolist() == [2, 0, 2, 0]
    extension.adjust(terms := {"loss": 0}, frames, layer(frames["observation", "observation"]))
    # The means are 5.5 and 2. In the mirror they are -4.5 and 0, which is off by 1 and by 2.
    assert (terms["symmetry_loss"], terms["loss"]) == (2.5, 7.5)


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        (lambda observations: 0, "cannot be called"),
        (lambda observations, actions: observations, "has to return"),
        (lambda observations, actions: ({}, actions), "None for observation"),
        (lambda observations, actions: (observations, actions[:, 0]), r"\[3\] for the actions"),
    ],
)
def test_a_wrong_mirror_is_named(mirror, message):
    with pytest.raises(UsageError, match=message):
        ppo_with({"algo.symmetry.mirror": mirror})


@pytest.mark.slow
def test_the_mirrored_policy_is_symmetric():
    settings = {"env.name": "torch:Pendulum", "total_frames": 60_000, "eval.episodes": 1}
    mirrored = {"algo.symmetry": {"mirror": mirror_pendulum, "loss_coef": 1}}
    plain, symmetric = (
        asymmetry(load_policy(train("ppo/pendulum", {**settings, **more})["run_dir"]))
        for more in ({}, mirrored)
    )
    assert symmetric < 0.1 and plain > 4 * symmetric


def test_the_loss_makes_choices_symmetric_too():
    settings = {"algo.symmetry.mirror": mirror_cartpole, "total_frames": 1600, "algo.lr": 0.01}
    losses = [
        np.mean([float(row["symmetry_loss"]) for row in rows(run("torch:CartPole", more))[-30:]])
        for more in (
            {**settings, "algo.symmetry.augment": False, "algo.symmetry.loss_coef": c}
            for c in (0, 10)
        )
    ]
    assert losses[1] < losses[0] / 10


def test_the_weight_of_curiosity_follows_its_schedule():
    linear = RNDConfig(weight=1, final_weight=0.2, from_frames=100, until_frames=300)
    step = RNDConfig(weight=1, final_weight=0, from_frames=200, until_frames=200)
    for config, expected in (linear, [1, 1, 0.6, 0.2]), (step, [1, 1, 0, 0]):
        assert [weight_at(config, n, 0) for n in (0, 100, 200, 400)] == pytest.approx(expected)
    assert weight_at(RNDConfig(weight=1, final_weight=0), 250, 0.25) == 0.75


@torch.no_grad()
def test_the_bonus_is_the_predictors_error_over_its_mean():
    rnd = {"weight": 0.5, "hidden": [], "outputs": 1, "updates": 1}
    ppo, env = ppo_with({"algo.rnd": rnd})
    curiosity, batch = ppo.extensions["rnd"], env.rollout(2)
    curiosity.networks["target"][0].weight[:] = torch.tensor([1.0, 0, 0])
    curiosity.networks["predictor"][0].weight[:] = 0
    batch["next", "observation"][..., 0] = torch.tensor([[0.0, 0], [0, 4]])
    batch["next", "reward"][:] = 1
    rewarded = curiosity.rewarded(batch, 0)["next", "reward"].flatten()
    # Centred, the inputs are -1, -1, -1 and 3, whose mean size is 1.5.
    assert rewarded.tolist() == pytest.approx([4 / 3, 4 / 3, 4 / 3, 2])
    assert (batch["next", "reward"] == 1).all()
    assert curiosity.networks["predictor"][0].weight[0, 0] == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.slow
def test_curiosity_finds_a_reward_that_plain_ppo_misses():
    def finds_it(more):
        """While it explores. Acting deterministically, an untrained policy may walk there too."""
        settings = {"env.name": Corridor, "total_frames": 12_000, "eval.episodes": 1, **more}
        summary = train("ppo/cartpole", settings, callbacks=[stop_once_found])
        return summary["frames"] < settings["total_frames"]

    def stop_once_found(iteration):
        if (iteration.metrics.get("episode_return") or 0) > 50:
            iteration.stop()

    assert finds_it({"algo.rnd.weight": 1, "algo.rnd.final_weight": 0})
    assert not finds_it({})
