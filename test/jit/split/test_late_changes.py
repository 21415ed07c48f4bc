"""What the audits of the first calls cannot show, as it comes only later."""

import types

import numpy as np
import pytest
import torch
from support.twins import Learner, Plain, assert_same, compare, run_fused

pytestmark = pytest.mark.usefixtures("ample_allowance")

CALLS, LATE = 30, 24


def agree(script):
    """On whichever path."""
    torch.manual_seed(0)
    expected = script(Plain), torch.rand(1)
    assert_same(run_fused(script)[0], expected)


@pytest.mark.parametrize("position", [int, torch.tensor])
def test_a_contiguous_copy_of_a_column_is_no_view(position, uncompiled):
    def script(wrap):
        table = torch.randn(3, CALLS, 2)

        @wrap
        def take(i, keep):
            column = table[:, i].contiguous()
            table[:, i] *= keep
            return column + 1

        return [take(position(i), torch.tensor(i < LATE)) for i in range(CALLS)], table

    compare(script)


def test_arrays_of_shared_weights_follow_them():
    def script(wrap):
        learner = Learner()
        learner.model.share_memory()

        @wrap
        def update(x, i):
            learner.update(x)
            return learner.model[0].bias.detach().numpy() if i % 10 == 9 else None

        results = [update(torch.randn(5, 3), i) for i in range(CALLS + 10)]
        return [torch.tensor(each) for each in results if each is not None], learner.state()

    assert compare(script)[0].plan.compiled


def test_numpy_raises_where_a_block_tells_it_to(uncompiled):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x, number):
            loss = learner.loss(x)
            with np.errstate(all="raise"):
                weight = np.log(number)
            (loss * weight).backward()
            learner.optimizer.step()

        for i in range(LATE):
            update(torch.randn(5, 3), 2.0 + i / 7)
        with pytest.raises(FloatingPointError):
            update(torch.randn(5, 3), 0.0)
        return learner.state()

    agree(script)


def is_the_best(run):
    return run.last is run.best


def says_to_skip(run):
    match run.last:
        case {"skip": True}:
            return True
    return False


@pytest.mark.parametrize("ask", [is_the_best, says_to_skip])
def test_a_kept_object_can_be_asked_what_it_is(ask, uncompiled):
    def script(wrap):
        run, results = types.SimpleNamespace(last={"sum": torch.zeros(())}, best={}), []

        @wrap
        def note(x):
            answer, run.last = ask(run), {"sum": x.sum()}
            return x * answer

        for i in range(CALLS):
            if i == LATE:
                run.best["skip"], run.last = True, run.best
            results.append(note(torch.randn(2)))
        return results

    agree(script)


def test_a_list_that_grows_can_be_matched(uncompiled):
    def script(wrap):
        @wrap
        def note(x, sums):
            sums.append(x.sum().item())
            match sums:
                case [_, _]:
                    return x * 2
            return x + 1

        sums = [0.0] * 3
        return [note(torch.randn(2), [0.0] if i == LATE else sums) for i in range(CALLS)]

    agree(script)


def test_an_array_keeps_its_identity(uncompiled):
    def script(wrap):
        learner, marker, results = Learner(), np.zeros((5, 3), np.float32), []

        @wrap
        def update(batch):
            batch["loss"] = learner.update(torch.as_tensor(batch["x"]))
            return batch["x"], batch["x"] is marker

        for i in range(CALLS):
            x = marker if i == LATE else np.full((5, 3), i, np.float32)
            returned, is_marker = update(batch := {"x": x})
            results.append((returned is x, batch["x"] is x, is_marker))
        return results, learner.state()

    agree(script)


def test_map_takes_an_array(uncompiled):
    def script(wrap):
        learner, data = Learner(), torch.randn(40, 3)
        update = wrap(lambda index: learner.update(data[index]))
        return update.map(np.arange(40).reshape(8, 5)), learner.state()

    compare(script)


def test_an_array_from_a_callback_sees_a_later_write(uncompiled):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x, keep):
            loss, row = learner.loss(x), x[0] * 2
            array = row.numpy()
            row.mul_(keep)
            loss.backward()
            learner.optimizer.step()
            return array

        keeps = torch.arange(CALLS) < LATE
        return [update(torch.randn(5, 3), keep).tolist() for keep in keeps], learner.state()

    agree(script)
