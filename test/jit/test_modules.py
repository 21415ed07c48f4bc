"""`fuse(module)` in the module's place."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from support.twins import assert_same, batches
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parametrizations
from torchrl.collectors import Collector
from torchrl.data import Categorical, OneHot
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from torchrl_ext import FusedFunction, SyncDataCollector, fuse, make_env
from torchrl_ext.jit.calls import Calls

pytestmark = [
    pytest.mark.usefixtures("uncompiled"),
    pytest.mark.filterwarnings("ignore:torchrl_ext.*gradient"),
]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.scale = 2.0

    def forward(self, x):
        return self.layers(x) * self.scale

    def twice(self, x):
        return self(x) + self(x)


def both_ways(script):
    """Compares `script(fuse)` with the same on plain modules, and gives what it has fused."""
    fused = []
    torch.manual_seed(0)
    expected = script(lambda module: module), torch.rand(1)
    torch.manual_seed(0)
    actual = script(lambda module: fused.append(fuse(module)) or fused[-1]), torch.rand(1)
    assert_same(actual, expected)
    return fused


@torch.no_grad()
def infer(module, calls=4):
    return list(map(module, batches(calls)))


def is_replayed(module):
    return "one graph" in module.plan.reason


def test_it_is_the_module_in_all_but_its_call():
    plain = Network()
    fused = fuse(plain)
    assert isinstance(fused, Network) and isinstance(fused, FusedFunction) and fuse(fused) is fused
    assert repr(fused) == repr(plain) and fused.layers is plain.layers
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert fused.eval() is fused and not plain.training and fused.double() is fused
    fused.scale, fused.head = 3.0, nn.Linear(1, 1)
    assert plain.scale == 3.0 and plain.head is fused.head
    del fused.head
    assert not hasattr(plain, "head") and not hasattr(fused, "head") and not hasattr(plain, "plan")


def test_changes_through_it_are_seen():
    def script(wrap):
        module, other = wrap(Network()), Network()
        results = infer(module)
        results += infer(module.eval())
        module.scale = 0.5
        results += infer(module)
        module.load_state_dict(other.state_dict())
        results += infer(module)
        handle = module.register_forward_hook(lambda _, given, result: result + 1)
        results += infer(module)
        handle.remove()
        with torch.no_grad():
            results.append(module.twice(torch.ones(5, 3)))
            results += map(module.to(torch.float64), torch.randn(4, 5, 3).double())
        return results, module.state_dict()

    (module,) = both_ways(script)
    assert is_replayed(module)


def test_repeat_and_map():
    plain = Network().eval()
    fused, rows = fuse(plain), torch.randn(6, 5, 3)
    with torch.no_grad():
        assert_same(fused.map(rows), list(map(plain, rows)))
        assert_same(fused.repeat(3, rows[0]), [plain(rows[0])] * 3)
    assert is_replayed(fused)


def test_names_of_the_module_come_first():
    class Planner(nn.Module):
        def __init__(self):
            super().__init__()
            self.repeat = 3

        def plan(self, x):
            return self(x) * self.repeat

        def forward(self, x):
            return x + 1

    assert fuse(Planner()).plan(torch.ones(())) == 6


def test_training_as_a_child_runs_plainly_and_acting_is_replayed(monkeypatch):
    seen, plain_call = [], Calls.call
    monkeypatch.setattr(Calls, "call", lambda *args: seen.append(1) or plain_call(*args))

    def script(wrap):
        parent = nn.Sequential(Network(), nn.Linear(8, 1))
        parent[0] = wrap(parent[0])
        optimizer, results = torch.optim.SGD(parent.parameters(), 0.01), []
        for x in batches(10):
            optimizer.zero_grad()
            parent(x).square().mean().backward()
            optimizer.step()
            results += infer(parent, 1)
        return results, parent.state_dict()

    with pytest.warns(UserWarning, match="needs a gradient") as caught:
        (child,) = both_ways(script)
    assert len(caught) == 1 and is_replayed(child) and len(seen) <= 12
    assert child(torch.ones(5, 3)).requires_grad and "needs a gradient" in child.plan.reason


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_is_fused_and_has_weights_of_its_own(duplicate):
    def script(wrap):
        parent = nn.Sequential(wrap(Network().eval()))
        results, twin = infer(parent), duplicate(parent)
        twin[0].layers[0].bias.data.add_(1)
        twin[0].scale = 5.0
        twins.append(twin[0])
        return results, infer(twin), infer(parent), twin.state_dict()

    twins = []
    both_ways(script)
    assert is_replayed(twins[-1])


def test_a_shallow_copy_has_attributes_of_its_own():
    fused = fuse(Network())
    twin = copy.copy(fused)
    twin.scale = 0.0
    assert fused.scale == 2.0 and twin.layers is fused.layers and not infer(twin)[-1].any()


@pytest.mark.parametrize(
    "make",
    [
        lambda wrap: wrap(nn.LazyLinear(2)),
        lambda wrap: parametrizations.weight_norm(wrap(nn.Linear(3, 2))),
        lambda wrap: wrap(parametrizations.weight_norm(nn.Linear(3, 2))),
        lambda wrap: wrap(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)))[:2],
        lambda wrap: wrap(torch.fx.symbolic_trace(Network())),
        lambda wrap: wrap(torch.jit.trace(nn.Linear(3, 2), torch.ones(1, 3))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_with_classes_of_their_own(make):
    def script(wrap):
        module = make(wrap)
        return infer(module, 6), module.state_dict(), type(module).__name__

    both_ways(script)


def test_in_a_tensordict_sequential_and_as_one():
    def script(wrap):
        first = wrap(TensorDictModule(Network(), ["x"], ["y"]))
        whole = wrap(TensorDictSequential(first, TensorDictModule(torch.tanh, ["y"], ["z"])))
        part = whole.select_subsequence(out_keys=["y"])
        with torch.no_grad():
            results = [each(TensorDict(x=x)) for each in (part, whole) for x in batches(4)]
            return results, first(x=torch.ones(5, 3)), whole.in_keys, whole.out_keys

    assert is_replayed(both_ways(script)[1])


def test_swapping_weights_where_both_forms_are_children():
    plain = nn.Linear(3, 3)
    parent, weight = nn.Sequential(plain, fuse(plain)), plain.weight
    with TensorDict.from_module(parent).data.clone().zero_().to_module(parent):
        assert not infer(parent)[-1].any()
    assert plain.weight is weight and infer(parent)[-1].any()


@pytest.mark.parametrize("fuses_update", [False, True])
def test_in_a_loss_with_target_weights(fuses_update):
    def script(wrap):
        actor = wrap(QValueActor(MLP(3, 2, num_cells=[8]), spec=OneHot(2)))
        loss = DQNLoss(actor, delay_value=True)
        optimizer, targets = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, tau=0.1)

        def update(batch):
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            targets.step()

        update, values = wrap(update) if fuses_update else update, []
        for x in batches(10):
            with torch.no_grad():
                batch = actor(TensorDict(observation=x, batch_size=5))
            values.append(batch["action_value"])
            batch["next"] = {"observation": -x, "reward": x[:, :1], "done": x[:, 1:2] > 1}
            update(batch)
        return values, [each for each in loss.state_dict().values() if torch.is_tensor(each)]

    fused = both_ways(script)
    assert not fuses_update or all(map(is_replayed, fused))


@pytest.mark.parametrize("ours", [False, True])
def test_as_the_policy_of_a_collector(ours):
    def script(wrap):
        env = make_env("torch:CartPole", 2)
        actor = wrap(QValueActor(MLP(4, 2, num_cells=[8]), spec=Categorical(2)))
        options = {"frames_per_batch": 20, "total_frames": 60}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            kind, options = (
                (SyncDataCollector, {**options, "fuse": True}) if ours else (Collector, options)
            )
            collectors.append(kind(env, actor, **options))
        return [batch["action_value"].clone() for batch in collectors[-1]]

    collectors = []
    (actor,) = both_ways(script)
    assert collectors[-1].plan.path == "fused" if ours else is_replayed(actor)
