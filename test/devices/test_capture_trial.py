"""The trial of a device graph, on a CPU whose "graph" is whatever a test plants."""

import itertools

import pytest
import torch

from torchrl_ext.devices import capture
from torchrl_ext.devices.capture import Captured, Effects
from torchrl_ext.devices.cpu import Cpu


class Capturing(Cpu):
    can_capture = True

    def __init__(self, graph):
        super().__init__()
        self.graph, self.replays = graph, 0

    def capture(self, work, stream, generators):
        def replay():
            self.replays += 1
            self.graph()

        return replay


class Descent:
    """SGD on flat weights. The last two have small gradients."""

    def __init__(self):
        torch.manual_seed(0)
        self.weights, self.noise = torch.randn(10) / 10, torch.zeros(3)
        self.gradient = torch.tensor([100.0] * 8 + [0.01] * 2)

    def __call__(self, count=10):
        self.weights[:count].add_(self.gradient[:count], alpha=-1e-4)
        self.noise.normal_()

    def run(self, graph, work=None, calls=4):
        """Why it was not captured, and how many replays there were."""
        results = [("the weights", self.weights), ("the noise", self.noise)]
        effects = Effects([self.weights, self.noise], results, [torch.default_generator])
        device, reasons = Capturing(graph), []
        captured = Captured(device, work or self, effects, reasons.append)
        for _ in range(calls):
            captured()
        return reasons, device.replays


def assert_as_after_plain_calls(descent, calls=4):
    state = torch.get_rng_state()
    plain = Descent()
    for _ in range(calls):
        plain()
    assert torch.equal(descent.weights, plain.weights) and torch.equal(descent.noise, plain.noise)
    assert torch.equal(state, torch.get_rng_state())


def test_a_sound_graph_is_used():
    descent = Descent()
    assert descent.run(descent) == ([], capture.TRIAL_ROUNDS + 3)
    assert_as_after_plain_calls(descent)


def test_a_graph_that_leaves_a_small_update_out_is_not_used():
    descent = Descent()
    reasons, _ = descent.run(lambda: descent(8))
    assert reasons == ["it runs uncaptured, as a replay differs in the weights"]
    assert_as_after_plain_calls(descent)


def test_a_kernel_that_adds_in_no_fixed_order_is_no_fault():
    descent, generator = Descent(), torch.Generator().manual_seed(0)
    terms = torch.randn(500, 10, generator=generator)
    terms -= terms.mean(0)

    def adam_on_noise():
        gradient = terms[torch.randperm(500, generator=generator)].sum(0)
        descent.weights.sub_(1e-3 * gradient / (gradient.abs() + 1e-8))

    assert descent.run(adam_on_noise, adam_on_noise) == ([], capture.TRIAL_ROUNDS + 3)


# Two originals are cloned first, and then two results in each of the two rounds of both ways.
@pytest.mark.parametrize("failing", range(10))
def test_without_memory_for_the_trial_the_work_goes_on_uncaptured(monkeypatch, failing):
    descent, clones = Descent(), itertools.count()

    def clone(tensor, plain=torch.Tensor.clone):
        if next(clones) >= failing:
            raise torch.OutOfMemoryError("out of memory")
        return plain(tensor)

    monkeypatch.setattr(torch.Tensor, "clone", clone)
    reasons, _ = descent.run(descent)
    assert reasons == ["it runs uncaptured, as there is not enough memory to check its graph"]
    assert_as_after_plain_calls(descent)
