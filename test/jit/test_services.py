"""Replay buffers and other ranks, inside a fused function."""

import warnings
from functools import partial

import numpy as np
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


def small_buffer(**options):
    buffer = data.ReplayBuffer(storage=parts.LazyTensorStorage(8), batch_size=2, **options)
    buffer.extend(torch.randn(8, 3))
    return buffer


@pytest.mark.parametrize("added_at", [0, 5])
def test_a_transform_sees_the_functions_present_state(added_at, uncompiled):
    def script(wrap):
        buffer, run, results = small_buffer(), {"step": 0}, []

        @wrap
        def update():
            run["step"] += 1
            return buffer.sample()

        for i in range(9):
            if i == added_at:
                buffer.append_transform(lambda rows: rows + run["step"])
            results.append(update())
        return results

    compare(script, "which the function uses too")


def test_a_transform_that_is_handed_the_functions_state_later_sees_it(uncompiled):
    def script(wrap):
        own, run = {"shift": {"step": 0}}, {"step": 0}
        buffer = small_buffer(transform=lambda rows: rows + own["shift"]["step"])
        update = wrap(lambda: (run.update(step=run["step"] + 1), buffer.sample()))
        results = update.repeat(5)
        own["shift"] = run
        return results + update.repeat(5)

    compare(script, "which the function uses too")


def test_a_tensor_that_is_stored_and_returned_is_one_tensor(uncompiled):
    def script(wrap):
        buffer = data.ReplayBuffer(storage=parts.ListStorage(8))
        store = wrap(lambda x: (doubled := x * 2, buffer.add(doubled))[0])
        for x in torch.ones(6, 1):
            store(x).add_(1)
        return buffer[:]

    compare(script, "which the function uses too")


def test_a_sample_that_is_the_stored_item_is_changed_there(uncompiled):
    def script(wrap):
        storage = parts.ListStorage(1)
        buffer = data.ReplayBuffer(storage=storage, batch_size=1, collate_fn=lambda items: items[0])
        buffer.add(TensorDict(x=torch.zeros(1)))
        count = wrap(lambda: (item := buffer.sample()).set("x", item["x"] + 1)["x"].item())
        return count.repeat(6)

    compare(script, "which the function uses too")


def test_an_argument_that_comes_to_lie_in_the_buffer_sees_it_written(uncompiled):
    def script(wrap):
        buffer = small_buffer()
        refill = wrap(lambda rows: (buffer.extend(rows + 1), rows.sum())[1])
        return [refill(buffer[:] if i > 5 else buffer[:].clone()) for i in range(9)]

    compare(script, "which the function uses too")


def test_a_warning_of_torchs_is_given_at_each_call(uncompiled):
    def script(wrap):
        loss = wrap(lambda x: torch.nn.functional.mse_loss(x[:, :1], x[:, 1]))
        with pytest.warns(UserWarning, match="target size") as caught:
            return loss.map(torch.randn(5, 4, 2)), [(w.filename, w.lineno) for w in caught]

    assert "one graph" in compare(script)[0].plan.reason


@pytest.mark.parametrize(
    "function", [lambda x: x.std(), lambda x: x * float(np.float64(1) / 0)], ids=["torch", "numpy"]
)
def test_a_warning_of_native_code_is_given_at_each_call(function, uncompiled):
    def script(wrap):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = wrap(function).map(torch.ones(8, 1))
        for each in caught:
            if "torchrl_ext" in str(each.message):
                warnings.warn(each.message, stacklevel=1)
        return results, [each.lineno for each in caught if "torchrl_ext" not in str(each.message)]

    compare(script, "shows a warning in every call")


def test_a_transform_sees_the_functions_with_blocks(uncompiled):
    def script(context, wrap):
        buffer = small_buffer(
            transform=lambda rows: rows + torch.is_grad_enabled() + torch.is_autocast_enabled("cpu")
        )
        return wrap(context(lambda: buffer.sample())).repeat(4)

    compare(partial(script, torch.no_grad()))
    compare(partial(script, torch.autocast("cpu")), "a replay would leave out")


def test_an_error_of_the_buffer_leaves_the_call_done_as_far(uncompiled):
    def script(wrap):
        learner, buffer, losses = Learner(), small_buffer(), []

        @wrap
        def update(x):
            losses.append(learner.update(x).item())
            return buffer.sample()

        update.map(torch.randn(4, 5, 3))
        buffer.empty()
        with pytest.raises(RuntimeError, match="empty storage"):
            update(torch.randn(5, 3))
        buffer.extend(torch.ones(2, 3))
        return update.map(torch.randn(3, 5, 3)), losses, learner.state()

    compare(script)


def test_a_buffer_may_be_filled_inside(uncompiled):
    def script(wrap):
        buffer = data.TensorDictReplayBuffer(storage=parts.LazyTensorStorage(30), batch_size=2)
        store = wrap(lambda batch: (buffer.extend(batch), buffer.add(batch[0]), buffer.sample()))
        given = [TensorDict(x=x, batch_size=2) for x in torch.randn(14, 2, 3)]
        return list(map(store, given)), given

    compare(script)
