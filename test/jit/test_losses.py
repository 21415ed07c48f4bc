"""Each of TorchRL's losses and value estimators does through `fuse` what it does plainly."""

import inspect
import re
import warnings
from functools import partial

import pytest
import torch
from support import losses
from support.twins import compare
from tensordict import TensorDict
from torchrl import objectives
from torchrl.data import OneHot
from torchrl.objectives import value

from torchrl_ext import fuse

pytestmark = pytest.mark.slow
CALLS = 30
MOST_TRACES = 6  # One that keeps needing new ones would be given up in a longer run.
# Adam divides by the gradient's size. A large eps keeps it from making steps out of rounding.
ADAM = {"lr": 1e-3, "eps": 1e-4}
RTOL, ATOL = 1e-4, 1e-5

# The others are replayed on torch's kernels. These have all the ops that any gives to native code.
COMPILED = [
    *("ClipPPOLoss", "KLPENPPOLoss", "DistributionalDQNLoss", "TD3BCLoss", "CrossQLoss"),
    *("CQLLoss", "IQLLoss", "QMixerLoss", "DiffusionBCLoss", "FQLLoss", "TransitiveQLoss"),
    *("GAILLoss-penalty", "DreamerActorLoss", "DreamerV3ActorLoss", "TdMpc2Loss", "SACLoss"),
]

LEFT_OUT = {
    "LossModule": "the base class",
    "DreamerModelLoss": "trains a world model",
    "DreamerV3ModelLoss": "trains a world model",
    "DreamerV3Loss": "joins a world model's loss to the actor's and the value's",
    "WorldModelLoss": "trains a world model",
    "ExponentialQuadraticCost": "PILCO's cost of a state, with nothing to train",
}


def entries(tensordict):
    return {key: each.detach().clone() for key, each in tensordict.items(True, True)}


def call(function, draw):
    """What each call returned and left in its batch, and the generator after them all."""
    returned, batches = [], []
    for _ in range(CALLS):
        returned.append(function(batch := draw()))
        batches.append(entries(batch))
    returned = [entries(each) for each in returned]  # Only now: no call may alter an earlier one's.
    return {"returned": returned, "batches": batches, "generator": torch.get_rng_state()}


def train(name, wrap):
    torch.manual_seed(0)
    case = losses.CASES[name]()
    loss = case.loss
    optimizer = torch.optim.Adam(loss.parameters(), **ADAM)

    @wrap
    def update(batch):
        terms = (case.terms or loss)(batch)
        optimizer.zero_grad()
        sum(term for key, term in terms.items() if key.startswith("loss")).backward()
        optimizer.step()
        if case.update_targets:
            case.update_targets()
        return terms.detach()

    outcome = call(update, case.draw)
    parameters, saved = dict(loss.named_parameters()), optimizer.state_dict()
    return update, outcome | {
        "parameters": parameters,
        "gradients": {key: each.grad for key, each in parameters.items()},
        "buffers": dict(loss.named_buffers()),
        "targets": {
            key: entries(each)
            for key, each in loss.named_modules()
            if re.search(r"target_\w+_params$", key)
        },
        "optimizer": saved["state"],
        "groups": saved["param_groups"],
    }


def check(run, looks):
    """Compare `run(fuse)` with the plain run. Returns whether it was compiled."""
    _, expected = run(lambda function: function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused, actual = run(fuse)
    torch.testing.assert_close(actual.pop("generator"), expected.pop("generator"), rtol=0, atol=0)
    torch.testing.assert_close(actual, expected, rtol=RTOL, atol=ATOL)
    told = [str(each.message) for each in caught if str(each.message).startswith("torchrl_ext")]
    assert (fused.plan.path, told) == ("fused", [])
    assert looks.count("trace") <= MOST_TRACES
    return fused.plan.compiled


@pytest.mark.parametrize("name", losses.CASES)
def test_a_loss_trains_as_it_does_plainly(name, looks, request):
    if name not in COMPILED:
        request.getfixturevalue("uncompiled")
    else:
        request.getfixturevalue("ample_allowance")
    assert check(partial(train, name), looks) == (name in COMPILED)


def test_every_loss_is_covered_or_left_out_by_name():
    exported = {
        name
        for name, each in vars(objectives).items()
        if inspect.isclass(each) and issubclass(each, objectives.LossModule)
    }
    covered = {type(build().loss).__name__ for build in losses.CASES.values()}
    assert covered == {name.split("-")[0] for name in losses.CASES}
    assert covered == exported - LEFT_OUT.keys()
    assert LEFT_OUT.keys() <= exported
    assert set(COMPILED) <= losses.CASES.keys()


def trajectories():
    """Some batches have no end of an episode, some have a few and some have nothing else."""
    ends = 1.2 * torch.rand(()) - 0.1
    batch = losses.transitions((losses.BATCH, 8), OneHot(losses.ACTIONS), ends)
    # Within an episode each step starts where the last one ended, which `shifted` relies on.
    following, done = batch["next", "observation"][:, :-1], batch["next", "done"][:, :-1]
    batch["observation"][:, 1:] = torch.where(done, batch["observation"][:, 1:], following)
    batch["action_log_prob"] = 0.3 * torch.randn(batch.shape) - 1
    return batch.refine_names(None, "time")


def team_trajectories():
    """Each agent has its own observation, and they share the reward and the ends."""
    batch = trajectories()
    for key in ("observation", ("next", "observation")):
        batch[key] = torch.stack([batch[key].roll(i, -1) for i in range(losses.AGENTS)], -2)
    return batch


ESTIMATORS = {
    "GAE": partial(value.GAE, lmbda=0.9, vectorized=False),
    "GAE-vectorized": partial(value.GAE, lmbda=0.9, vectorized=True),
    "GAE-shifted": partial(value.GAE, lmbda=0.9, vectorized=False, shifted=True),
    "GAE-vectorized-shifted": partial(value.GAE, lmbda=0.9, vectorized=True, shifted=True),
    "MultiAgentGAE": partial(value.MultiAgentGAE, lmbda=0.9),
    "TD0": value.TD0Estimator,
    "TD1": value.TD1Estimator,
    "TDLambda": partial(value.TDLambdaEstimator, lmbda=0.9, vectorized=False),
    "TDLambda-vectorized": partial(value.TDLambdaEstimator, lmbda=0.9, vectorized=True),
    "VTrace": lambda **kwargs: value.VTrace(actor_network=losses.categorical(), **kwargs),
}


def estimate(name, wrap):
    torch.manual_seed(0)
    estimator = wrap(ESTIMATORS[name](gamma=0.95, value_network=losses.value()))
    draw = team_trajectories if name == "MultiAgentGAE" else trajectories
    with torch.no_grad():
        return estimator, call(estimator, draw)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_value_estimator_gives_what_it_does_plainly_wherever_episodes_end(name, looks):
    assert check(partial(estimate, name), looks)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_long_rollout_is_few_ops_and_a_nan_spreads_as_far(vectorized):
    def script(wrap):
        estimator = value.GAE(gamma=0.99, lmbda=0.9, value_network=None, vectorized=vectorized)
        estimator, done = wrap(estimator), torch.rand(8000, 1) < 0.01
        reward = torch.randn(8000, 1).index_fill(0, torch.tensor(5000), torch.nan)
        following = {"reward": reward, "done": done, "state_value": torch.randn(8000, 1)}
        batch = TensorDict(state_value=torch.randn(8000, 1), next=following, batch_size=8000)
        return estimator(batch)["advantage"][:4000]

    compare(script)
