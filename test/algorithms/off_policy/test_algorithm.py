"""SAC, TD3 and DQN: fused against TorchRL's eager loss and torch's Adam, and their buffer."""

import copy

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.runs import box, held, rows, run, toy
from torchrl.objectives import SoftUpdate

from torchrl_ext import make_env, resolve_device, train
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.adam import EPSILON
from torchrl_ext.algorithms.replay.storage import Replay
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.distributed import Ranks
from torchrl_ext.modules.agent import Policy
from torchrl_ext.training.evaluation.saved_runs import evaluate_run
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
CPU = resolve_device("cpu")
TASKS = {"sac": "Pendulum", "td3": "Pendulum", "dqn": "CartPole"}


def set_up(name, fuse, **config):
    torch.manual_seed(0)
    env = make_env(f"torch:{TASKS[name]}", 4, seed=0, max_episode_steps=13 if name == "dqn" else 3)
    config = ALGORITHM_CONFIGS[name](batch_size=32, buffer_frames=500, lr=3e-3, tau=0.1, **config)
    algorithm = ALGORITHMS[name].for_run(
        env, config, ModelConfig(hidden=[16]), Ranks(CPU), total_updates=1, fuse=fuse
    )
    return algorithm, ResumableCollector(env, algorithm.policy, CPU, 20, fuse=False).rollout()


def eager_update(name, algorithm, optimizers, targets):
    """One update as TorchRL's examples take it."""

    def descend(optimizer, loss):
        algorithm.loss.zero_grad()
        loss.backward()
        optimizer.step()

    loss = algorithm.loss
    if name == "td3":
        for _ in range(2):
            descend(optimizers[0], loss.value_loss(data := algorithm.draw())[0])
        descend(optimizers[1], loss.actor_loss(data)[0])
    else:
        terms = loss(algorithm.draw())
        descend(optimizers[0], sum(value for key, value in terms.items() if key.startswith("loss")))
    targets.step()


@pytest.mark.parametrize("name", TASKS)
def test_fused_updates_equal_the_eager_loss_and_optimiser(name):
    fused, batch = set_up(name, True, random_frames=0, updates_per_frame=0.15)
    before = copy.deepcopy(fused.loss.state_dict())
    torch.manual_seed(1)
    assert fused.learn_from(batch, 0)["updates"] == 12
    assert fused._updates.fused and fused._updates.plan.compiled

    eager, _ = set_up(name, False, random_frames=10**6)
    eager.learn_from(batch, 0)
    optimizers = [
        torch.optim.Adam(o.parameters, 3e-3, eps=EPSILON) for o in eager.optimizers.values()
    ]
    targets = SoftUpdate(eager.loss, tau=0.1)
    torch.manual_seed(1)
    for count in eager.replay.loads(12 // eager.group):
        for _ in range(count):
            eager_update(name, eager, optimizers, targets)
    after = {k: v for k, v in fused.loss.state_dict().items() if torch.is_tensor(v)}
    expected = {key: eager.loss.state_dict()[key] for key in after}
    torch.testing.assert_close(after, expected, atol=2e-4, rtol=1e-3)
    weights = [key for key in after if key.endswith("weight")]
    assert any("target" in key for key in weights)
    assert all((after[key] - before[key]).abs().max() > 2e-3 for key in weights)


@pytest.mark.parametrize("name", TASKS)
def test_every_frame_is_stored_once_and_only_termination_stops_the_bootstrap(name):
    algorithm, batch = set_up(name, False, random_frames=10**6, gamma=0.5)
    assert algorithm.learn_from(batch, 0)["value_loss"] is None
    stored, flat = held(algorithm.replay), batch.reshape(-1)
    assert torch.equal(stored["now.observation"], flat["observation"])
    assert torch.equal(stored["next.observation"], flat["next", "observation"])
    assert torch.equal(algorithm.agent.head.action(stored["sample"])["action"], flat["action"])
    next(algorithm.replay.loads(1))
    data = algorithm.draw()
    assert (data["next", "done"] & ~data["next", "terminated"]).any()
    target = algorithm.loss.value_estimator.value_estimate(data, next_value=torch.ones(32, 1))
    torch.testing.assert_close(target, data["next", "reward"] + 0.5 * ~data["next", "terminated"])


def test_a_hard_target_moves_only_when_it_is_due():
    dqn, batch = set_up("dqn", True, random_frames=0, updates_per_frame=0.05, target_every=8)
    dqn.config.tau, start = 1.0, dqn._targets["all"].clone()
    dqn.learn_from(batch, 0)
    assert torch.equal(dqn._targets["all"], start)
    dqn.learn_from(batch, 0)
    torch.testing.assert_close(dqn._targets["all"], dqn.optimizers["all"].weights)


@given(st.integers(4, 12), st.lists(st.integers(1, 4), min_size=1, max_size=9), st.integers(1, 3))
def test_a_buffer_keeps_the_newest_and_is_dealt_to_any_number_of_ranks(capacity, sizes, ranks):
    def replay(rank, world_size):
        config = SACConfig(buffer_frames=capacity, batch_size=2)
        return Replay({"n": torch.tensor(0)}, config, Ranks(CPU, rank, world_size), 1)

    first, numbers = replay(0, 1), torch.arange(sum(sizes) + 2)
    for part in numbers[:-2].split(sizes):
        first.add({"n": part})
    later = [replay(rank, ranks) for rank in range(ranks)]
    for each in later:
        each.begin_loading([first.state_dict()])
        for chunk in first.chunks():
            each.load_chunk(0, chunk)
    kept = [n for each in later for n in held(each).get("n", numbers[:0]).tolist()]
    assert sorted(kept) == numbers[:-2][-capacity:].tolist()
    if ranks == 1:
        for each in (first, *later):
            each.add({"n": numbers[-2:]})
        assert first.state_dict() == later[0].state_dict()
        assert torch.equal(first._room["n"][: first.count], later[0]._room["n"][: first.count])


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_resumed_run_equals_an_unbroken_one_and_exports(name, tmp_path):
    settings = {
        "env": {"name": f"torch:{TASKS[name]}", "num_envs": 4},
        "algo": {
            "random_frames": 64,
            "buffer_frames": 200,
            "batch_size": 32,
            "updates_per_frame": 0.3,
        },
        **{"rollout_steps": 16, "model.hidden": [16], "eval.max_steps": 5, "fuse": True},
    }
    whole = train(name, {**settings, "total_frames": 512, "run_dir": tmp_path / "whole"})
    for frames in (256, 512):
        parts = train(name, {**settings, "total_frames": frames, "run_dir": tmp_path / "parts"})
    assert parts["weights_sha256"] == whole["weights_sha256"]

    trained, env = TrainedRun(tmp_path / "parts"), make_env(settings["env"]["name"], 9)
    data = Policy(trained.agent(env, CPU), 9, deterministic=True)(env.reset())
    exported = torch.export.load(export_policy(trained, onnx=False)[0]).module()
    torch.testing.assert_close(exported(data["observation"]), data["action"])
    assert evaluate_run(trained)["eval_return"] == pytest.approx(whole["eval_return"])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("td3", {"env.name": "CartPole-v1"}, "td3 needs continuous actions.*use sac, dqn or ppo"),
        ("dqn", {"env.name": "Pendulum-v1"}, "dqn needs one discrete action"),
        ("td3", {"model.recurrent": "gru"}, "needs ppo"),
        ("dqn", {"model.shared_cnn": True}, "needs ppo"),
        ("td3", {"algo.buffer_frames": 8}, "cannot hold the 64 frames"),
        (
            "sac",
            {"algo.buffer_frames": 10**12},
            r"replay buffer take at least .* GiB: lower algo.buffer_frames",
        ),
    ],
)
def test_what_cannot_work_is_refused(name, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(name, {**settings, "run_dir": tmp_path / "run", "device": "cpu"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("frames", "fused"), [(500, False), (3000, False), (50_000, True)])
def test_auto_fuses_the_update_of_a_run_that_has_many(frames, fused):
    settings = {"total_frames": frames, "algo.updates_per_frame": 0.25, "algo.random_frames": 0}
    learner = Learner(load_config("dqn", settings.items()), Ranks(CPU), None)
    learner.iterate(StopRequest())
    assert learner.summary()["update_path"] == ("fused" if fused else "stock")
    assert fused or "too short" in learner.summary()["update_reason"]


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_critics_learn_from_an_observation_that_the_actor_lacks(name, tmp_path):
    """The reward is a secret number, so only critics that read it can predict it."""
    seen = spaces.Dict(public=box(1), secret=box(1))
    env = toy(obs=seen, pay=lambda env, action: float(env.last["secret"][0]))
    more = {"model.actor_keys": ["public"], "algo.gamma": 0.01, "algo.lr": 0.02}
    more |= {"total_frames": 320, "algo.updates_per_frame": 0.5, "algo.batch_size": 32}
    last = rows(run(env, more | {"run_dir": str(tmp_path)}, name))[-1]
    assert float(last["value_loss"]) < 0.1, "the secret's variance is 1/3"
