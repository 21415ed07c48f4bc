"""The examples that need Ray."""

import re

import pytest
from support.docs import follow, run_docstring

from torchrl_ext import tune

pytestmark = pytest.mark.extra("ray")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_config_trains_alone_under_torchrun_and_on_ray():
    *outputs, hashes = follow("scale-up.md")
    returns = re.findall(r"Evaluation return (\S+)", "".join(outputs))
    assert len(returns) == 3 and min(map(float, returns)) > -250
    alone, on_ray, under_torchrun = re.findall("[0-9a-f]{64}", hashes)
    assert alone != on_ray == under_torchrun


def test_the_example_of_tune():
    run_docstring(tune)
