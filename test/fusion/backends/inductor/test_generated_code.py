"""The Metal and Triton source that Inductor writes for our kernels. None of it is run."""

import re
from functools import partial

import pytest
import torch
from measuring import launches
from support.graphs import fused_rows

from torchrl_ext.devices.mps import KERNEL_BUFFERS, Mps

pytestmark = pytest.mark.slow


def kernels_of(workload):
    runs = launches.last_schedule(workload).runs()
    return [kernel for run in runs if run.backend.generates_code for kernel in run.kernels]


def most_buffers(kernels):
    return max(n for kernel in kernels for n in launches.metal_buffers(launches.metal_code(kernel)))


@pytest.mark.parametrize("name", ["cartpole", "ppo_update", "sac_update"])
def test_metal_kernels_take_no_more_buffers_than_metal_has(name):
    assert 4 < most_buffers(kernels_of(partial(launches.WORKLOADS[name], 16))) <= KERNEL_BUFFERS


def test_a_sum_of_many_tensors_fits_metal_only_because_of_the_limit(monkeypatch):
    terms = [torch.full((8,), float(i)) for i in range(40)]
    kernels = kernels_of(partial(fused_rows, lambda *terms: [sum(terms)], terms))
    assert most_buffers(kernels) <= KERNEL_BUFFERS
    monkeypatch.setattr(Mps, "inductor_options", {})
    assert most_buffers(kernels) > KERNEL_BUFFERS


@pytest.mark.parametrize(("envs", "apart"), [(256, False), (4096, True)])
def test_elementwise_work_stays_out_of_a_long_reduction_to_one_value(envs, apart):
    def step(x):
        return [x.sin(), (x > 1).any()]

    (kernel,) = kernels_of(partial(fused_rows, step, [torch.ones(envs)]))
    reductions = re.findall(r"def triton_(?:red|per)_.*?\'\'\'", launches.triton_code(kernel), re.S)
    assert reductions and apart == all("sin(" not in each for each in reductions)


def test_triton_reductions_are_not_tuned_by_timing():
    (kernel,) = kernels_of(partial(fused_rows, lambda x: [x.sum(1)], [torch.ones(64, 4096)]))
    code = launches.triton_code(kernel)
    assert "reduction(" in code and "'deterministic': True" in code
    assert "'deterministic': False" not in code
