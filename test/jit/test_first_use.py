"""What happens once must stay out of its first trace, and `fuse` changes nothing in it."""

import pytest
import torch
from support.launch import finish, start
from support.twins import batches, compare

from torchrl_ext.fusion.state import refs

MODEL = torch.nn.Linear(3, 2)


@torch.no_grad()
def act(x):
    return MODEL(x)


def test_the_first_fused_function_may_use_a_global_model():
    def script(wrap):
        refs._no_gradient.cache_clear()
        return list(map(wrap(act), batches(5)))

    compare(script)


PLAIN_PROGRAM = """
import builtins, logging, multiprocessing, signal, sys, warnings, torch

def settings():
    return (
        torch.distributions.Distribution._validate_args, multiprocessing.get_start_method(True),
        builtins.print, warnings.warn, dict(vars(logging.Logger)), signal.getsignal(signal.SIGINT),
        sys.getprofile(), torch.get_num_threads(), bytes(torch.get_rng_state().numpy()),
    )

model = torch.nn.Linear(2, 2)
optimizer, before = torch.optim.Adam(model.parameters()), settings()
from torchrl_ext import fuse

@fuse
def update(x):
    torch.distributions.Normal(model(x), 1.0).log_prob(x).sum().backward()
    optimizer.step()

update.repeat(4, torch.ones(2))
assert "one graph" in update.plan.reason and "torchrl" not in sys.modules and settings() == before
try:
    update(torch.full((2,), torch.nan))
except ValueError:
    print("validated")
"""


@pytest.mark.slow
def test_fuse_leaves_a_plain_torch_program_as_it_was(tmp_path):
    assert finish(start(tmp_path, "-c", PLAIN_PROGRAM)).endswith("validated\n")


SGD_IN_GLOBALS = """
import warnings, torch
from torchrl_ext import fuse

warnings.filterwarnings("error", "torchrl_ext")
MODEL = torch.nn.Linear(2, 2)
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), 0.1)

@fuse
def update(x):
    OPTIMIZER.zero_grad()
    MODEL(x).square().mean().backward()
    OPTIMIZER.step()

for _ in range(4):
    update(torch.randn(3, 2))
print(update.plan.reason)
"""


@pytest.mark.slow
def test_the_first_fused_function_of_a_process_may_use_a_global_sgd(tmp_path):
    assert "one graph" in finish(start(tmp_path, "-c", SGD_IN_GLOBALS))
