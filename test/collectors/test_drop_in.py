"""The arguments and methods of `Collector`, and the envs, transforms and policies in common use."""

import gc
import itertools
import tracemalloc
from functools import partial

import gymnasium
import pytest
import torch
import workloads
from support.compare import assert_same, check_against_stock, collect
from support.envs import Drift, gaussian_policy, linear_policy
from support.launch import wait_for
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import Composite, LazyTensorStorage, MultiStep, NonTensor, ReplayBuffer, Unbounded
from torchrl.envs import ExplorationType, GymEnv, GymWrapper, SerialEnv, TransformedEnv
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_ext import SyncDataCollector, make_env

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]


def drift():
    return Drift(), gaussian_policy()


def test_cartpole_equals_stock_with_a_deterministic_policy():
    def build():
        return workloads.cartpole(16), workloads.discrete_policy()

    options = {"exploration_type": ExplorationType.DETERMINISTIC, "steps": 64}
    ours, _ = check_against_stock(build, "fused", **options)
    assert isinstance(ours, Collector)
    assert ours.plan.compiled


OPTIONS = {
    "total_frames": {"total_frames": 180},
    "init_random_frames": {"init_random_frames": 120},
    "max_frames_per_traj": {"max_frames_per_traj": 4},
    "set_truncated": {"max_frames_per_traj": 5, "set_truncated": True},
    "reset_at_each_iter": {"reset_at_each_iter": True},
    "postproc": {"postproc": MultiStep(0.9, 3)},
    "split_trajs": {"split_trajs": True},
    "trajs_per_batch": {"trajs_per_batch": 7, "traj_format": "padded"},
    "mode": {"exploration_type": ExplorationType.DETERMINISTIC},
    "return_same_td": {"return_same_td": True},
    "use_buffers": {"use_buffers": False},
    "compact_obs": {"compact_obs": True},
    "track_traj_ids": {"track_traj_ids": False},
    "device": {"device": "cpu"},
    "policy_device": {"policy_device": "cpu", "steps": 50},
    "storing_device": {"storing_device": "cpu", "env_device": "cpu"},
}


@pytest.mark.filterwarnings("ignore:split_trajs")
@pytest.mark.parametrize("name", OPTIONS)
def test_option(name):
    check_against_stock(drift, "fused", **OPTIONS[name])


METHODS = {
    "reset": lambda c: c.reset(),
    "reset index": lambda c: c.reset([1, 3]),
    "set_seed": lambda c: c.set_seed(7),
    "load_state_dict": lambda c: c.load_state_dict(c.state_dict(), strict=False),
    "update_policy_weights_": lambda c: c.update_policy_weights_(
        TensorDict.from_module(gaussian_policy())
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_method_between_batches(name):
    ours, stock = check_against_stock(drift, "fused", between=lambda c, _: METHODS[name](c))
    assert ours.state_dict()["frames"] == stock.state_dict()["frames"]
    assert ours.state_dict()["traj_pool"] == stock.state_dict()["traj_pool"]


TRANSFORMS = {
    "StepCounter": lambda: envs.StepCounter(4),
    "RewardSum": envs.RewardSum,
    "InitTracker": envs.InitTracker,
    "ObservationNorm": lambda: envs.ObservationNorm(0.5, 2.0, in_keys=["observation"]),
    "DoubleToFloat": envs.DoubleToFloat,
    "CatFrames": lambda: envs.CatFrames(3, -1, in_keys=["observation"], out_keys=["frames"]),
    "CatTensors": lambda: envs.CatTensors(["observation"], "joined", del_keys=False),
    "RewardScaling": lambda: envs.RewardScaling(1.0, 0.1),
    "VecNormV2": lambda: envs.VecNormV2(["observation", "reward"], reduce_batch_dims=True),
    "FrameSkip": lambda: envs.FrameSkipTransform(2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name):
    def build():
        return TransformedEnv(Drift(), TRANSFORMS[name]()), gaussian_policy()

    check_against_stock(build, "fused", tolerance=1e-3)


def recurrent(kind):
    cell = kind(input_size=3, hidden_size=8, in_key="observation", out_key="features")
    env = TransformedEnv(Drift(), envs.Compose(envs.InitTracker(), cell.make_tensordict_primer()))
    return env, TensorDictSequential(cell, linear_policy(8, key="features"))


def exploring(make):
    env = Drift()
    return TransformedEnv(env, envs.InitTracker()), TensorDictSequential(linear_policy(), make(env))


class Pixels(Drift):
    def setup(self):
        self.observation_spec = Composite(
            observation=Unbounded((5, 3)),
            pixels=Unbounded((5, 3, 8, 8), dtype=torch.uint8),
            shape=(5,),
        )

    def draw(self, data):
        level = (self.age * 20).to(torch.uint8)[:, None, None, None]
        return data.set("pixels", level + torch.randint(9, (5, 3, 8, 8), dtype=torch.uint8))

    def _step(self, tensordict):
        return self.draw(super()._step(tensordict))

    def _reset(self, tensordict=None, **kwargs):
        return self.draw(super()._reset(tensordict))


def convolutional():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    return Pixels(), TensorDictModule(lambda x: network(x / 255), ["pixels"], ["action"])


def pendulum_env():
    env = TransformedEnv(envs.PendulumEnv(seed=0), envs.StepCounter(7))
    return env, TensorDictModule(lambda x: x.sin()[..., None], ["th"], ["action"])


class Plain(nn.Linear):
    def forward(self, observation):
        return super().forward(observation)


FUSED = {
    "LSTM": partial(recurrent, modules.LSTMModule),
    "GRU": partial(recurrent, modules.GRUModule),
    "no policy": lambda: (Drift(), None),
    "plain module": lambda: (Drift(), Plain(3, 3)),
    "epsilon-greedy": partial(exploring, lambda env: modules.EGreedyModule(env.action_spec, 0.5)),
    "Gaussian noise": partial(
        exploring, lambda env: modules.AdditiveGaussianModule(env.action_spec)
    ),
    "Ornstein-Uhlenbeck": partial(
        exploring, lambda env: modules.OrnsteinUhlenbeckProcessModule(env.action_spec)
    ),
    "images": convolutional,
    "PendulumEnv": pendulum_env,
    "torch:CartPole": lambda: (make_env("torch:CartPole", 4, seed=0), workloads.discrete_policy()),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    def anneal(collector, _):
        if isinstance(collector.policy, TensorDictSequential) and hasattr(
            collector.policy[-1], "step"
        ):
            collector.policy[-1].step(60)

    check_against_stock(FUSED[name], "fused", batches=12, steps=6, between=anneal)


def seeded(env, *transforms):
    env.set_seed(0)
    for transform in transforms:
        env = env.append_transform(transform)
    return env


def vector(name, mode, count=4, **kwargs):
    made = [partial(gymnasium.make, name, **kwargs)] * count
    return GymWrapper(gymnasium.vector.SyncVectorEnv(made, autoreset_mode=mode))


def usual():
    return envs.DoubleToFloat(), envs.StepCounter(), envs.RewardSum()


SPLIT = {
    "GymEnv": lambda: (
        seeded(GymEnv("Pendulum-v1", max_episode_steps=9), *usual()),
        gaussian_policy(3, 1),
    ),
    "GymEnv, one-hot": lambda: (seeded(GymEnv("CartPole-v1")), None),
    "GymEnv, frame skip": lambda: (seeded(GymEnv("Pendulum-v1", frame_skip=2)), None),
    "vector": lambda: (seeded(vector("CartPole-v1", "SameStep"), *usual()), None),
    "vector, manual reset": lambda: (seeded(vector("CartPole-v1", "Disabled"), *usual()), None),
    "vector, infos": lambda: (
        seeded(vector("HalfCheetah-v5", "SameStep", 2, max_episode_steps=10), *usual()),
        None,
    ),
    "SerialEnv": lambda: (seeded(SerialEnv(2, partial(GymEnv, "CartPole-v1")), *usual()), None),
    "gym:": lambda: (make_env("CartPole-v1", 4, seed=0), workloads.discrete_policy()),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split(name):
    ours, _ = check_against_stock(SPLIT[name], "split", steps=20)
    assert ";" not in ours.plan.reason


class Labelled(Drift):
    def setup(self):
        self.observation_spec = Composite(
            observation=Unbounded((5, 3)), label=NonTensor((5,)), shape=(5,)
        )

    def _step(self, tensordict):
        return super()._step(tensordict).set_non_tensor("label", "step")

    def _reset(self, tensordict=None, **kwargs):
        return super()._reset(tensordict).set_non_tensor("label", "reset")


def test_data_that_are_not_tensors_take_the_stock_path():
    ours, _ = check_against_stock(lambda: (Labelled(), linear_policy()), "stock", fuse="auto")
    assert "label" in ours.plan.reason


@pytest.mark.parametrize(("extend", "path"), [(True, "fused"), (False, "stock")])
def test_replay_buffer(extend, path):
    stored = []
    for cls in (Collector, SyncDataCollector):
        buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        collector, yielded = collect(cls, drift, 3, 12, replay_buffer=buffer, extend_buffer=extend)
        assert yielded == [None] * 3
        stored.append(buffer[:])
    assert_same(*stored)
    assert collector.plan.path == path


def test_start_fills_the_buffer_from_a_thread():
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000, ndim=2))
    collector = SyncDataCollector(*drift(), frames_per_batch=50, replay_buffer=buffer, fuse=True)
    collector.start()

    def filled():
        torch.rand(1)  # This thread draws from the generator too.
        return buffer.write_count >= 2000

    try:
        wait_for(filled)
    finally:
        collector.async_shutdown()
    assert collector.plan.path == "fused"


def test_hooks_and_policy_factory():
    calls = []
    collector = SyncDataCollector(
        Drift,
        policy_factory=linear_policy,
        frames_per_batch=20,
        total_frames=40,
        pre_collect_hook=lambda: calls.append("before"),
        post_collect_hook=lambda batch: calls.append(batch.shape),
        fuse=True,
    )
    assert len(list(collector)) == 2
    assert calls == ["before", (5, 4)] * 2
    collector.shutdown()
    assert collector.plan.path == "fused"


def test_workers_of_a_multi_process_collector_share_one_pool_of_ids():
    collector = MultiSyncCollector(
        [partial(make_env, "torch:CartPole", 4)] * 2,
        workloads.discrete_policy(),
        frames_per_batch=400,
        collector_class=SyncDataCollector,
    )
    try:
        batch = torch.cat([batch.clone() for batch in itertools.islice(collector, 3)], -1)
    finally:
        collector.shutdown()
    ids, done = batch["collector", "traj_ids"].flatten(0, 1), batch["next", "done"].flatten(0, 1)
    assert torch.equal(ids[:, 1:] != ids[:, :-1], done[:, :-1, 0])
    assert ids.unique().numel() == 8 + done[:, :-1].sum()


def test_a_backend_hands_the_work_to_fused_workers():
    collector = SyncDataCollector(
        partial(make_env, "torch:CartPole", 4),
        frames_per_batch=80,
        num_collectors=1,
        sync=True,
        fuse=True,
    )
    try:
        assert isinstance(collector, MultiSyncCollector)
        assert next(iter(collector)).numel() == 80
        assert collector.get_distant_attr("plan")[0].compiled
    finally:
        collector.shutdown()


@pytest.mark.parametrize(
    ("total_steps", "path", "compiled"),
    [
        (100, "stock", [False, False]),
        (1500, "fused", [False, False]),
        (9000, "fused", [True, True]),
        (None, "fused", [False, True]),
    ],
)
def test_auto_decides_from_counts(total_steps, path, compiled):
    frames = -1 if total_steps is None else 5 * total_steps
    collector = SyncDataCollector(*drift(), frames_per_batch=500, total_frames=frames)
    seen = [collector.plan.compiled for _ in itertools.islice(collector, 12)]
    assert (collector.plan.path, [seen[0], seen[-1]]) == (path, compiled)


def test_batches_are_contiguous_and_never_overwritten():
    collector = SyncDataCollector(*drift(), frames_per_batch=50, fuse=True)
    kept = [(batch, batch.clone()) for batch in itertools.islice(collector, 4)]
    for batch, copy in kept:
        assert batch.is_contiguous()
        assert_same(batch, copy, 0)
    assert_same(collector.fake_tensordict(), kept[0][0].zero_())


def test_batches_feed_stock_gae_and_loss():
    env, policy = drift()
    critic = modules.ValueOperator(nn.Linear(3, 1), ["observation"])
    batch = next(iter(SyncDataCollector(env, policy, frames_per_batch=100, fuse=True)))
    with torch.no_grad():
        GAE(gamma=0.9, lmbda=0.9, value_network=critic)(batch)
    losses = ClipPPOLoss(policy, critic)(batch.reshape(-1))
    assert losses["kl_approx"].abs() < 1e-4
    losses["loss_objective"].backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in policy.parameters())


@pytest.mark.parametrize("name", ["gym:Pendulum-v1", "torch:Pendulum"])
def test_one_seed_reproduces_a_run(name):
    policy = gaussian_policy(3, 1)

    def run(seed):
        normaliser = envs.VecNormV2(["observation"], reduce_batch_dims=True)
        env = make_env(name, 3).append_transform(normaliser)
        collector = SyncDataCollector(env, policy, frames_per_batch=60)
        collector.set_seed(seed)
        return next(iter(collector))

    assert_same(run(1), run(1), 0)
    assert not torch.equal(run(1)["observation"][:, 0], run(2)["observation"][:, 0])


class GoesBad(Drift):
    def setup(self):
        self.clock = torch.zeros(())

    def reward(self):
        self.clock += 1
        bad = (self.clock >= 17) & (torch.arange(5) >= 3)
        return torch.where(bad[:, None], torch.nan, super().reward())


@pytest.mark.parametrize("fuse", [True, False])
def test_nan_is_reported_once_with_key_env_and_step(fuse):
    collector = SyncDataCollector(GoesBad(), linear_policy(), frames_per_batch=50, fuse=fuse)
    with pytest.warns(
        RuntimeWarning, match=r"batch 1, \('next', 'reward'\) is nan at env 3, step 6"
    ) as caught:
        list(itertools.islice(collector, 4))
    assert len(caught) == 1


def test_memory_stays_flat_without_the_garbage_collector():
    batches = iter(SyncDataCollector(*drift(), frames_per_batch=60, fuse=True))
    for _ in range(20):
        next(batches)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        traced = []
        for _ in range(2):  # In the first round, an audit replaces the one snapshot that is kept.
            for _ in range(1000):
                next(batches)
            traced.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert traced[1] - traced[0] < 200_000


def test_draws_differ_across_steps_envs_and_batches_and_follow_their_distributions():
    def act(observation):
        logits = torch.tensor([0.2, 0.3, 0.5]).log().expand(len(observation), 3)
        choice = torch.distributions.Categorical(logits=logits).sample()
        return torch.randn_like(observation), torch.rand(len(observation)), choice

    policy = TensorDictModule(act, ["observation"], ["action", "uniform", "choice"])
    collector = SyncDataCollector(Drift(50), policy, frames_per_batch=5000, fuse=True)
    batch = torch.cat(list(itertools.islice(collector, 4)), -1)
    noise = batch["action"]
    assert len(noise.flatten(0, 1).unique(dim=0)) == batch.numel()
    for samples, cdf in ((noise, torch.special.ndtr), (batch["uniform"], lambda x: x)):
        ordered = samples.flatten().sort().values
        gap = (cdf(ordered) - torch.linspace(0, 1, len(ordered))).abs().max()
        assert gap < 1.95 / len(ordered) ** 0.5  # Kolmogorov-Smirnov at p = 0.001.
    assert (noise[:, 1:] * noise[:, :-1]).mean().abs() < 0.02
    assert (noise[1:] * noise[:-1]).mean().abs() < 0.02
    shares = batch["choice"].flatten().bincount() / batch.numel()
    torch.testing.assert_close(shares, torch.tensor([0.2, 0.3, 0.5]), atol=0.015, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_statistics_in_shared_memory_leave_no_lock_held():
    env = make_env("torch:Pendulum", 3).append_transform(envs.VecNorm(["observation"]))
    env.reset()
    env.transform._td.share_memory_()
    collector = SyncDataCollector(env, frames_per_batch=12, fuse=True)
    assert collector.plan.path != "fused" and env.transform.lock.acquire(block=False)
    env.transform.lock.release()
    assert next(iter(collector)).shape == (3, 4)
