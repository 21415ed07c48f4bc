"""What a device graph can and cannot hold, and what happens then."""

import pytest
import torch
from support import npu
from support.compare import assert_same, collect
from support.envs import Drift, linear_policy
from torchrl.collectors import Collector

from torchrl_ext import SyncDataCollector, make_env
from torchrl_ext.fusion.runtime import state_copies

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]
WHOLE = "the whole step runs as one graph"


class Custom(Drift):
    """Without random numbers or resets of its own. Its reward is `function(env)`."""

    def __init__(self, function, device):
        super().__init__(5, device)
        self.function, self.columns = function, torch.tensor([2, 0])
        self.gain, self.visits = torch.ones(3, device=device), torch.zeros(1, device=device)
        self.limit += 1000

    def restart(self, mask):
        self.state = torch.where(mask[:, None], 0.25, self.state)

    def reward(self):
        return self.function(self).reshape(5, -1).float()[:, :1]


def run(function, device, between=None, batches=3, cls=SyncDataCollector, **options):
    options |= {"fuse": True} if cls is SyncDataCollector else {}
    collector, data = collect(
        cls,
        lambda: (Custom(function, device), linear_policy()),
        batches,
        6,
        between,
        device=device,
        **options,
    )
    return collector, torch.cat(data, -1).to("cpu", non_blocking=False)


def against_stock(function, card, between=None, **options):
    _, expected = run(function, "cpu", between, cls=Collector, **options)
    ours, actual = run(function, card.torch, between, **options)
    assert_same(actual, expected)
    return ours


def all_differ(data):
    rewards = data["next", "reward"][..., 0].T
    return len(rewards.unique(dim=0)) == len(rewards)


@pytest.mark.also_simulated
@pytest.mark.parametrize(
    "draw",
    [
        lambda env: torch.normal(env.state * 0, 2.0),
        lambda env: torch.normal(1.0, env.state * 0 + 2),
        lambda env: torch.normal(env.state * 0, env.state * 0 + 2),
        lambda env: torch.normal(0.0, 2.0, (5,), device=env.device),
    ],
)
def test_every_form_of_normal_is_captured_and_draws_anew(card, draw):
    ours, data = run(draw, card.torch)
    assert ours.plan.reason == WHOLE and all_differ(data)
    assert 1.3 < data["next", "reward"].std() < 2.7


@pytest.mark.simulated
@pytest.mark.parametrize("used", [True, False])
def test_a_random_op_that_launches_nothing_is_caught_even_if_its_result_is_masked(
    card, monkeypatch, used
):
    monkeypatch.setattr(npu, "SILENT_IN_CAPTURE", {"uniform_"})
    ours, data = run(lambda env: (torch.rand_like(env.state) * used).sin().cos().tanh(), card.torch)
    assert "replay differs" in ours.plan.reason and all_differ(data) == used


@pytest.mark.simulated
def test_any_op_that_a_capture_drops_is_caught_and_costs_no_data(card, monkeypatch):
    monkeypatch.setattr(npu, "SILENT_IN_CAPTURE", {"cumsum"})
    ours = against_stock(lambda env: env.state.cumsum(0), card)
    assert "replay differs" in ours.plan.reason


@pytest.mark.simulated
def test_a_graph_that_repeats_its_random_numbers_is_caught(card, monkeypatch):
    def replay(graph, original=npu.NPUGraph.replay):
        generator = card.default_generator()
        generator.set_state(vars(graph).setdefault("frozen", generator.get_state()))
        original(graph)

    monkeypatch.setattr(npu.NPUGraph, "replay", replay)
    ours, data = run(lambda env: torch.rand_like(env.state), card.torch)
    assert "replay differs" in ours.plan.reason and all_differ(data)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "draw"),
    [
        (
            "bernoulli",
            lambda env: (
                env.state.new_full((5, 20), 0.5).bernoulli()
                * 2.0 ** torch.arange(20, device=env.device)
            ).sum(1),
        ),
        ("exponential_", lambda env: torch.empty_like(env.state).exponential_()),
        ("randperm", lambda env: torch.randperm(500, device=env.device)),
    ],
)
def test_an_op_that_cannot_be_captured_is_named_and_the_rest_is_replayed(card, counts, name, draw):
    ours, data = run(draw, card.torch)
    assert f"runs aten.{name}" in ours.plan.reason and "test_capture.py:" in ours.plan.reason
    assert "failed" not in ours.plan.reason and all_differ(data) and counts["replays"] >= 2 * 6


@pytest.mark.simulated
def test_after_a_failed_capture_the_generator_draws_on(card, monkeypatch):
    monkeypatch.setattr(npu, "HOST_READS", {*npu.HOST_READS, "cumsum"})
    ours, data = run(lambda env: torch.rand_like(env.state).cumsum(0), card.torch)
    assert "capture failed (cumsum" in ours.plan.reason and all_differ(data)


def attend(env):
    x = env.state.repeat(1, 8).view(5, 1, 3, 8).cumsum(2)
    if x.is_cpu:
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, False)[0]


def overwrite(env):
    x = env.state.clone()
    x[:, torch.tensor([0])] = 7
    return x + env.state


def fill_by_masks(env):
    x = env.state.clone()
    x[x[:, 0] > 0.3] = 0.0
    x[:, x[0] < 0.3] = x[1, 1].clone()
    return x.index_put((x > 0.5,), torch.tensor(2.0)).sum(1)


def without_out_kernels(env):
    x, first = env.state, env.state.argmax(1, keepdim=True)
    gradient = torch.ops.aten.threshold_backward(x, x, 0) + torch.ops.aten.gelu_backward(x, x)
    return gradient[first[:, 0]].scatter_add(1, first, x) + x.max() + x.min() + x.std() + x.var()


CAPTURED = {
    "a list as an index": lambda env: env.state[:, [2, 0]],
    "a CPU index": lambda env: env.state[:, torch.arange(3).flip(0)],
    "a CPU index in an attribute": lambda env: env.state[:, env.columns],
    "writing at a CPU index": overwrite,
    "writing one value through a mask": fill_by_masks,
    "a CPU scalar": lambda env: torch.where(env.state > 0.2, torch.tensor(2.0), env.state),
    "ops without an out= kernel": without_out_kernels,
    "efficient attention": attend,
}


@pytest.mark.also_simulated
@pytest.mark.parametrize("name", CAPTURED)
def test_what_stays_one_graph(card, name):
    if name == "efficient attention" and card.kind != "cuda":
        pytest.skip("only CUDA has this kernel")
    ours = against_stock(CAPTURED[name], card, lambda collector, i: collector.env.columns.fill_(i))
    assert ours.plan.reason == WHOLE and not npu.counts["cpu fallbacks"]


@pytest.mark.stand_in
def test_a_cpu_index_in_a_policy_is_not_uploaded_at_every_step(card, counts):
    policy = linear_policy()
    policy.module.register_forward_hook(lambda _, inputs, x: x[:, torch.tensor([1])].neg())
    options = {"policy_device": card, "env_device": "cpu", "storing_device": "cpu", "fuse": True}
    collector = SyncDataCollector(
        make_env("Pendulum-v1", 2), policy, frames_per_batch=12, **options
    )
    collector.rollout()
    counts.clear()
    collector.rollout()
    assert counts["uploads"] == counts["replays"] == 6


def counting(env):
    env.visits += 1
    return env.state @ env.gain + env.visits


@pytest.mark.parametrize("large", [False, True])
def test_a_replaced_tensor_costs_no_capture_and_the_old_one_is_left_alone(
    card, counts, monkeypatch, large
):
    def replace(collector, index):
        env = collector.env
        kept.extend((tensor, tensor.clone()) for tensor in (env.gain, env.visits))
        env.gain, env.visits, env.columns = env.gain + 1, env.visits * 2, env.columns.clone()
        captures.append(counts and counts["captures"])

    if large:  # Such a tensor is used where it lies, until it is first replaced.
        monkeypatch.setattr(state_copies, "SMALL_BYTES", 0)
    kept, captures = [], []
    against_stock(
        lambda env: counting(env) + env.state[:, env.columns].sum(), card, replace, batches=4
    )
    assert all(torch.equal(tensor, value) for tensor, value in kept)
    assert counts is None or captures[4:] == ([1, 2, 2, 2] if large else [1] * 4)


def test_a_simulator_that_writes_the_policys_weights_is_seen_at_once(card):
    class Meddling(Custom):
        steps = 0

        def reward(self):
            self.steps += 1
            self.bias.data.add_(0.1)
            return super().reward()

    def build(device):
        env, policy = Meddling(lambda env: env.state, device), linear_policy().to(device)
        vars(env)["bias"] = policy.module[0].bias
        return env, policy

    _, expected = collect(Collector, lambda: build("cpu"), 2, 6, device="cpu")
    ours, actual = collect(
        SyncDataCollector, lambda: build(card.torch), 2, 6, device=card, fuse=True
    )
    assert ours.plan.path == "split"
    assert_same(actual[-1].to("cpu", non_blocking=False), expected[-1])


@pytest.mark.simulated
def test_all_captures_of_a_card_share_one_stream(card, counts):
    for _ in range(2):
        run(counting, card.torch, batches=1)
    assert counts["captures"] == 2 and counts["streams"] <= 1
