"""CrossQ, and the running statistics that it has beside its weights."""

import pytest
import torch
from gymnasium import spaces
from support.launch import finish, torchrun
from support.runs import box, exported, learnt, run, settings_for, toy, until_return
from torchrl.modules import BatchRenorm1d

from torchrl_ext import load_policy, make_env, train
from torchrl_ext.algorithms.adam import EPSILON
from torchrl_ext.algorithms.off_policy.crossq import CrossQ
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import CrossQConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.layers import BatchRenorm, batch_statistics

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
SMALL = {
    **{"model.critic_hidden": [8], "algo.updates_per_frame": 0.5, "algo.renorm_warm_up": 4},
    "algo.lr_schedule": "constant",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("batches", [0, 200, 1000])
def test_the_layer_and_its_gradients_are_torchrls_just_after_its_warm_up(batches):
    torch.manual_seed(0)
    ours, theirs = BatchRenorm(3, 200), BatchRenorm1d(3, eps=1e-3, warmup_steps=200)
    ours.batches.fill_(batches)
    theirs.num_batches_tracked.fill_(min(batches, 200))
    values = torch.randn(16, 3) * torch.tensor([0.1, 2, 9]) + torch.tensor([-9, 1, 9])
    weights, results = torch.randn(16, 3), []
    for layer in (ours, theirs):
        layer.weight.data, given = torch.tensor([0.5, 2, -1]), values.clone().requires_grad_()
        with batch_statistics(layer):
            outputs = layer(given)
        gradients = torch.autograd.grad((outputs * weights).sum(), [given, *layer.parameters()])
        results.append([outputs, *gradients])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_statistics_start_as_a_plain_mean_and_ignore_train_mode():
    layer = BatchRenorm(1, 10).train()
    with batch_statistics(layer):
        for batch in ([0.0, 2], [2.0, 8]):
            layer(torch.tensor(batch)[:, None])
    assert layer(torch.tensor([[8.0]])).item() == pytest.approx((8 - 3) / 5.001**0.5)
    assert [each.item() for each in layer.buffers()] == [3, 5, 2]


def set_up(fuse, random_frames):
    torch.manual_seed(0)
    env = make_env("torch:Pendulum", 4, seed=0, max_episode_steps=3)
    config = CrossQConfig(
        batch_size=32, lr=3e-3, updates_per_frame=0.15, renorm_warm_up=2, buffer_frames=500
    )
    config.random_frames, model = random_frames, ModelConfig(hidden=[16])
    algorithm = CrossQ.for_run(env, config, model, Ranks(CPU), total_updates=1, fuse=fuse)
    algorithm.policy.epsilon.fill_(1)
    batch = ResumableCollector(env, algorithm.policy, CPU, 20, fuse=False).rollout()
    torch.manual_seed(1)
    algorithm.learn_from(batch, 0)
    return algorithm


def test_fused_updates_equal_the_eager_loss_and_optimiser():
    fused, eager = set_up(True, 0), set_up(False, 10**6)
    assert fused.update_plan().compiled
    critic, actor = (
        torch.optim.Adam(each.parameters, 3e-3, (0.5, 0.999), EPSILON)
        for each in eager.optimizers.values()
    )

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    loss = eager.loss
    for _ in range(sum(eager.replay.loads(4))):
        for _ in range(3):
            with batch_statistics(loss.qvalue_network):
                descend(critic, loss.qvalue_loss(data := eager.draw())[0])
        with batch_statistics(loss.actor_network):
            policy_loss, more = loss.actor_loss(data)
        descend(actor, policy_loss + loss.alpha_loss(more["log_prob"]))
    saved = fused.state_dict()["weights"]
    torch.testing.assert_close(saved, eager.state_dict()["weights"], atol=3e-4, rtol=1e-3)
    assert saved["critic.0.batches"].tolist() == [[12], [12]], "the warm-up's are undone"
    assert fused.agent.actor.body[0].batches.item() == 4


def test_each_minibatch_reports_its_absolute_errors():
    algorithm, reports = set_up(False, 10**6), []
    list(algorithm.replay.loads(1))
    data, critics = algorithm.draw(), algorithm.optimizers["critic"]
    data[WEIGHT], data["next", "terminated"][:] = torch.rand(32), True
    critics.weights.zero_(), critics.lr.zero_()
    algorithm.draw, algorithm.reader.report = data.copy, reports.append
    with torch.no_grad():
        loss = algorithm.learn()[0]
    errors = data["next", "reward"].flatten().abs()
    torch.testing.assert_close(reports, [errors] * 3)
    torch.testing.assert_close(
        loss, 2 * (errors.square() * data[WEIGHT]).sum() / data[WEIGHT].sum()
    )


def test_the_statistics_are_resumed_deployed_and_handed_on():
    def pendulum(**more):
        return run("torch:Pendulum", SMALL | more | {"fuse": "exact"}, "crossq")

    whole = pendulum(total_frames=64, run_dir="whole")
    for frames in (32, 64):
        pendulum(total_frames=frames, run_dir="parts")
    (weights, state), (resumed, resumed_state) = learnt("whole"), learnt("parts")
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)
    torch.testing.assert_close(resumed_state["weights"], state["weights"], atol=0, rtol=0)

    seen = hidden = torch.randn(5, 3)
    for index in (0, 3):
        mean, var, scale, shift = (
            weights[f"actor.layers.{index}.{name}"]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        assert mean.any()
        hidden = (hidden - mean) / (var + 1e-3).sqrt() * scale + shift
        linear = (weights[f"actor.layers.{index + 1}.{name}"] for name in ("weight", "bias"))
        hidden = torch.nn.functional.linear(hidden, *linear)
        hidden = hidden if index else hidden.relu()
    expected = 2 * hidden[:, :1].tanh()
    torch.testing.assert_close(exported(whole)(seen), expected)
    torch.testing.assert_close(torch.as_tensor(load_policy("whole")(seen[0])), expected[0])

    pendulum(init_from="whole", run_dir="next", **{"algo.updates_per_frame": 0.07})
    counts = [each["weights"]["critic.0.batches"] for each in (state, learnt("next")[1])]
    assert (counts[1] - counts[0]).tolist() == [[3], [3]]


RANKS = """
import sys, torch
from torchrl_ext import train
from torchrl_ext.algorithms.off_policy.crossq import CrossQ

plain = CrossQ.learn_from

def learn_from(self, batch, progress):
    batch["observation"][:] = batch["next", "observation"][:] = self.ranks.rank
    metrics = plain(self, batch, progress)
    torch.save(self.statistics(), f"{self.ranks.rank}.pt")
    return metrics

CrossQ.learn_from = learn_from
train("crossq", %r)
"""


@pytest.mark.slow
def test_ranks_share_the_mean_of_their_statistics(tmp_path):
    settings = settings_for("crossq", SMALL | {"env.name": "torch:Pendulum", "run_dir": "run"})
    (tmp_path / "script.py").write_text(RANKS % settings)
    finish(torchrun(tmp_path, "script.py"))
    first, second = (torch.load(f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first["actor.0.running_mean"], torch.full((3,), 0.5))
    torch.testing.assert_close(first["critic.0.running_mean"][:, :3], torch.full((2, 3), 0.5))


def test_it_takes_images_a_critics_own_inputs_and_bfloat16():
    seen = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), "uint8"), state=box(2), critic=box(1))
    more = {"algo.n_step": 2, "algo.buffer_on_host": True, "precision": "bfloat16"}
    state = learnt(run(toy(obs=seen), SMALL | more, "crossq")["run_dir"])[1]["weights"]
    assert state["critic.0.running_var"].shape == (2, 128 + 2 + 1 + 1)
    assert all(each.isfinite().all() for each in state.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.name": "CartPole-v1"}, "crossq needs continuous actions.*use sac, dqn or ppo"),
        ({"algo.atoms": 11}, "no target networks"),
        ({"algo.tau": 0.1}, "no target networks"),
        ({"algo.batch_size": 1}, "Raise algo.batch_size"),
        ({"model.factory": "f.py:f", "model.critic_hidden": None}, "builds them itself"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        run("torch:Pendulum", settings, "crossq")


@pytest.mark.slow
def test_it_solves_the_pendulum():
    settings = {"model.hidden": [32, 32], "model.critic_hidden": [64, 64], "algo.batch_size": 64}
    settings |= {"algo.random_frames": 1000, "total_frames": 30_000, **until_return(-250, 2000)}
    assert train("crossq", settings | {"run_dir": "run", "device": "cpu"})["eval_return"] >= -250
