"""Finding, comparing, undoing and saving Python state."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torchrl_ext.fusion import SavedState, Snapshot


def world():
    hidden = torch.zeros(1)
    return SimpleNamespace(
        x=torch.zeros(2),
        pair=(torch.ones(1), 3),
        table={"a": 1},
        queue=deque([1]),
        members={1},
        array=np.zeros(2),
        read=lambda: hidden,
        generator=torch.Generator(),
        simulator=SimpleNamespace(x=torch.zeros(1)),
    )


def snapshot_of(env):
    snapshot = Snapshot.of({"env": env}, lambda value: value is env.simulator)
    snapshot.mark()
    return snapshot


def test_tensors_are_found_in_attributes_tuples_and_closures_but_not_in_sealed_objects():
    snapshot = snapshot_of(world())
    assert [slot.path for slot in snapshot.slots] == ["env.x", "env.pair[0]", "env.read.hidden"]
    assert list(snapshot.generators) == ["env.generator"]


CHANGES = {
    "env.pair[1]": lambda env: setattr(env, "pair", (env.pair[0], 4)),
    "env.table['a']": lambda env: env.table.update(a=True),
    "env.queue": lambda env: env.queue.append(2),
    "env.members": lambda env: env.members.add(2),
    "env.array": lambda env: env.array.fill(1),
    "env.new": lambda env: setattr(env, "new", None),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_is_noticed_named_and_undone(path):
    before = snapshot_of(env := world())
    assert before.untouched()
    CHANGES[path](env)
    assert not before.untouched()
    assert before.differences(before.again())[0] == path
    before.restore()
    assert before.differences(before.again()) == []


def test_another_tensor_in_a_slot_is_no_difference():
    before = snapshot_of(env := world())
    env.x.add_(1)
    assert before.untouched()
    before.rebind(1, other := torch.zeros(1))
    assert env.pair == (other, 3) and not before.untouched()
    assert before.differences(before.again()) == []


def test_saved_state_goes_back_by_path():
    old, new = world(), world()
    old.x, old.pair = torch.ones(5), (torch.full((1,), 7.0), 3)
    old.generator.manual_seed(3)
    saved = SavedState(snapshot_of(old), {"env.x"}, set()).save(
        lambda path, _: "hidden" not in path
    )
    assert list(saved["tensors"]) == ["env.x", "env.pair[0]"]
    target, kept = SavedState(snapshot_of(new), set(), set()), new.pair[0]
    assert target.fits(saved) and not target.fits({**saved, "rebound": []})
    target.restore(saved)
    assert new.x.tolist() == [1] * 5 and new.pair[0] is kept and kept == 7
    assert torch.equal(new.generator.get_state(), old.generator.get_state())
