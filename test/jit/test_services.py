"""Replay buffers and other ranks, inside a fused function."""

import pytest
import torch
from support.launch import ROOT, finish, torchrun
from support.twins import Learner, compare
from tensordict import TensorDict
from torchrl import data
from torchrl.data import replay_buffers as parts

BUFFERS = {
    "plain": lambda **options: data.ReplayBuffer(**options),
    "with indices": lambda **options: data.TensorDictReplayBuffer(**options),
    "in epochs": lambda **options: data.TensorDictReplayBuffer(
        sampler=parts.SamplerWithoutReplacement(), **options
    ),
    "transformed": lambda **options: data.ReplayBuffer(
        transform=lambda batch: batch.set("x", batch["x"] + torch.rand(1)), **options
    ),
}


def fill(buffer, count):
    buffer.extend(
        TensorDict(x=torch.randn(count, 3), next={"y": torch.randn(count)}, batch_size=count)
    )


@pytest.mark.parametrize("name", BUFFERS)
def test_sampling_inside_follows_a_buffer_that_grows_and_wraps(name, looks):
    def script(wrap):
        learner, results = Learner(), []
        buffer = BUFFERS[name](storage=parts.LazyTensorStorage(50), batch_size=4)
        update = wrap(lambda: (learner.update((batch := buffer.sample())["x"]), batch))
        for i in range(8):
            fill(buffer, 10)
            results += [*update.repeat(6), update()]
            if i == 5:
                looks.clear()
        assert looks == []
        counts = [
            getattr(buffer, f"_{name}_count_value") for name in ("sample_call", "sampled_item")
        ]
        return results, learner.state(), [getattr(each, "value", each) for each in counts]

    compare(script)


class Greedy(parts.RandomSampler):
    def __init__(self):
        super().__init__()
        self.priorities = torch.arange(20.0)

    def sample(self, storage, batch_size):
        return self.priorities.topk(batch_size).indices, {}

    def update_priority(self, index, priority, *, storage=None):
        self.priorities[index] = priority


def test_priorities_are_updated_between_the_samples(uncompiled):
    def script(wrap):
        learner = Learner()
        buffer = data.TensorDictReplayBuffer(sampler=Greedy(), storage=parts.LazyTensorStorage(20))
        fill(buffer, 20)

        @wrap
        def update():
            batch = buffer.sample(4)
            learner.update(batch["x"])
            buffer.update_priority(batch["index"], batch["x"].abs().sum(-1))
            return batch["index"]

        return update.repeat(12), learner.state()

    compare(script)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [(len, "of a ReplayBuffer"), (lambda buffer: buffer.sample()["x"].tolist(), "tolist")],
)
def test_a_refusal_after_a_sample_draws_no_second_one(habit, reason, uncompiled):
    def script(wrap):
        sampler = parts.SamplerWithoutReplacement()
        buffer = data.ReplayBuffer(
            storage=parts.LazyTensorStorage(40), sampler=sampler, batch_size=4
        )
        fill(buffer, 40)
        results = wrap(lambda: (buffer.sample(), habit(buffer))).repeat(4)
        assert type(buffer) is data.ReplayBuffer
        return results

    compare(script, reason)


@pytest.mark.slow
def test_ranks_and_distributed_data_parallel_under_torchrun(tmp_path):
    assert finish(torchrun(tmp_path, ROOT / "test" / "jit" / "two_ranks.py")).count("agreed") == 2
