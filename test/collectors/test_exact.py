"""`fuse="exact"` is bit-equal to TorchRL on the CPU, where a chaotic env shows the last bit."""

import pytest
from support.compare import check_against_stock
from support.envs import drift, gaussian_policy
from torchrl.envs import GymEnv, PendulumEnv, SerialEnv

from torchrl_ext import SyncDataCollector, UsageError, make_env, train

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def chaotic():
    def push(env, action):
        env.state = (50 * env.state + action).sin().exp()

    env = drift(37, push=push)
    env.limit = env.limit * 20
    return env, gaussian_policy()


def gym():
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    env.set_seed(0)
    return env, gaussian_policy(3, 1)


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (chaotic, "fused"),
        (lambda: (PendulumEnv(), None), "fused"),
        (lambda: (make_env("torch:Pendulum", num_envs=37), gaussian_policy(3, 1)), "fused"),
        (gym, "split"),
    ],
)
def test_batches_are_bit_equal(build, path):
    ours, _ = check_against_stock(build, path, 3, 40, fuse="exact", tolerance=0)
    assert not ours.plan.compiled


def test_another_word_is_refused_with_the_choices():
    with pytest.raises(UsageError, match="True, False, 'auto' or 'exact', not 'precise'"):
        SyncDataCollector(*chaotic(), frames_per_batch=37, fuse="precise")


@pytest.mark.slow
def test_training_learns_bit_for_bit_what_it_does_unfused(tmp_path):
    def summary(fuse):
        keys = {"env.name": "torch:CartPole", "total_frames": 4096, "device": "cpu", "fuse": fuse}
        return train("ppo/cartpole", {**keys, "run_dir": tmp_path / str(fuse)})

    exact, plain = summary("exact"), summary(False)
    assert exact["collector_path"] == "fused"
    assert exact["weights_sha256"] == plain["weights_sha256"]
