"""Updates that read their settings from a config, be it OmegaConf's or by a computed name."""

import dataclasses
import types

import pytest
import torch
from support.twins import Learner, batches, compare
from tensordict import TensorDict
from torchrl.data import OneHot
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def omegaconf():
    return pytest.importorskip("omegaconf").OmegaConf


def settings(omegaconf):
    """About as many keys as the config of a large training script."""
    config = omegaconf.create(
        {
            "base": {"norm": 0.5, "name": "square"},
            "optim": {"max_grad_norm": "${base.norm}", "weight": 2.0, "same": "${.weight}"},
            "loss": {"terms": [1.0, 0.5], "kind": "${base.name}", "clip": True, "base": "${base}"},
            **{f"group{i}": {f"key{j}": j for j in range(15)} for i in range(10)},
        }
    )
    omegaconf.set_struct(config, True)
    return config


def test_a_loss_of_torchrl_reads_a_config_anywhere(omegaconf, looks):
    def script(wrap):
        cfg = settings(omegaconf)
        loss = DQNLoss(QValueActor(MLP(4, 2, num_cells=[8]), spec=OneHot(2)), delay_value=False)
        optimizer = torch.optim.Adam(loss.parameters(), eps=1e-4)

        @wrap
        def update(batch):
            value = loss(batch)["loss"] * cfg["optim"]["same"] * sum(cfg.loss.terms)
            value = value.square() if cfg.loss.kind == "square" else value
            optimizer.zero_grad()
            (value * cfg.get("absent", 1.5) * cfg.loss.base.norm).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), cfg.optim.max_grad_norm)
            optimizer.step()
            return value.item()

        def batch():
            done = torch.rand(8, 1) < 0.1
            following = {"observation": torch.randn(8, 4), "reward": torch.ones(8, 1), "done": done}
            data = {"observation": torch.randn(8, 4), "action": OneHot(2).rand((8,))}
            return TensorDict({**data, "next": following}, batch_size=8)

        losses = [update(batch()) for _ in range(8)]
        looks.clear()
        return losses + [update(batch()) for _ in range(20)], list(loss.parameters())

    (update,) = compare(script)
    assert looks == [] and "one graph" in update.plan.reason


CHANGES = {
    "a value": lambda cfg: cfg.optim.__setattr__("weight", 3.0),
    "what is interpolated": lambda cfg: cfg.base.__setattr__("norm", 0.25),
    "an interpolation": lambda cfg: cfg.optim.__setattr__("same", "${base.norm}"),
    "a group": lambda cfg: cfg.__setattr__("base", {"norm": 4.0, "name": "abs"}),
    "a string": lambda cfg: cfg.base.__setattr__("name", "abs"),
    "a flag": lambda cfg: cfg.loss.__setattr__("clip", False),
    "a list": lambda cfg: cfg.loss.terms.append(2.0),
    "an item": lambda cfg: cfg.loss.terms.__setitem__(0, 7),
    "a merge": lambda cfg: cfg.merge_with({"base": {"norm": 9.0}}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("as_argument", [False, True])
def test_a_change_between_calls_is_seen(omegaconf, change, as_argument):
    def script(wrap):
        cfg = settings(omegaconf)
        optim, loss = cfg.optim, cfg.loss  # The root is reached only through these.

        def scale(x, optim=optim):
            x = getattr(x, loss.kind)() * optim.same * sum(loss.terms) + optim.max_grad_norm
            return x.clamp(max=3) if loss.clip else x

        scale, arguments = wrap(scale), [optim] if as_argument else []
        results = [scale(x, *arguments) for x in batches(5)]
        CHANGES[change](cfg)
        return results + [scale(x, *arguments) for x in batches(5)]

    compare(script)


@pytest.mark.parametrize("key", ["weight", "same"])
def test_a_value_that_is_annealed_needs_no_further_trace(omegaconf, looks, key):
    def script(wrap):
        cfg, learner = settings(omegaconf), Learner()
        update = wrap(lambda x: learner.update(x * cfg.optim[key]))
        for i, x in enumerate(batches(30)):
            if i == 10:
                looks.clear()
            cfg.optim.weight = 1 - i / 30
            update(x)
        return learner.state()

    (update,) = compare(script)
    assert looks == [] and "one graph" in update.plan.reason


def test_what_resolvers_read_is_seen(omegaconf, monkeypatch):
    def script(wrap):
        factors = [2.0]
        omegaconf.register_new_resolver("times", lambda x: x * factors[0], replace=True)
        monkeypatch.setenv("A_SHIFT", "1.5")
        cfg = omegaconf.create({"a": 3, "b": "${times:${a}}", "c": "${oc.env:A_SHIFT}"})
        scale = wrap(lambda x: x * cfg.b + float(cfg.c))
        results = list(map(scale, batches(4)))
        factors[0] = 5.0
        results += map(scale, batches(4))
        monkeypatch.setenv("A_SHIFT", "-4")
        results += map(scale, batches(4))
        omegaconf.register_new_resolver("times", lambda x: -x, replace=True)
        return results + list(map(scale, batches(4)))

    compare(script)


def test_a_counter_in_a_config(omegaconf):
    def script(wrap):
        cfg = omegaconf.create({"step": 0})

        @wrap
        def count(x):
            cfg.step += 1
            return x * cfg.step

        results = [(count(x), cfg.step) for x in batches(40)]
        cfg.step = -5
        return results + [(count(x), cfg.step) for x in batches(10)]

    (count,) = compare(script)
    assert "one graph" in count.plan.reason


def by_name(learner, wrap):
    config = types.SimpleNamespace(weight=0.5)
    return wrap(lambda x, name="weight": learner.update(x * getattr(config, name)))


def test_a_computed_name_beside_the_spent_iterators_of_an_mlp():
    def script(wrap):
        learner = Learner()
        learner.model = MLP(3, 1, num_cells=[8])
        learner.optimizer = torch.optim.Adam(learner.model.parameters())
        learner.spent = [iter(()), iter(range(0)), (each for each in ())]
        list(learner.spent[-1])
        return list(map(by_name(learner, wrap), batches(6)))

    compare(script)


@pytest.mark.parametrize("items", [[], [1.0]])
def test_an_iterator_that_may_go_on_is_hidden_state(items):
    def script(wrap):
        queue = list(items)
        iterator = iter(queue)
        return list(map(wrap(lambda x: x + next(iterator, 0.0)), batches(3)))

    compare(script, refusal="whose state is hidden")


@dataclasses.dataclass
class Bounds:
    min: float = -1.0
    max: float = "${shift}"


@dataclasses.dataclass
class Structured:
    shift: float = 0.5
    bounds: Bounds = dataclasses.field(default_factory=Bounds)


def test_a_structured_config_is_read_in_other_ways(omegaconf):
    def script(wrap):
        cfg = omegaconf.structured(Structured)

        @wrap
        def bound(x):
            shift = omegaconf.to_container(cfg, resolve=True)["shift"]
            factor = getattr(cfg, "absent", 2) + ("bounds" in cfg)
            return x.clamp(**cfg.bounds) * factor + shift + omegaconf.select(cfg, "bounds.min")

        results = list(map(bound, batches(5)))
        cfg.shift = 0.25
        results += map(bound, batches(5))
        cfg.bounds.min = -0.5
        return results + list(map(bound, batches(5)))

    compare(script)
