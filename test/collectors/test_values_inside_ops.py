"""Ops that read a tensor's values where no dispatch mode sees it, and lookups by a tensor."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.compare import check_against_stock
from support.envs import Drift, actor, after, drift, linear_policy, total
from torch import nn
from torch.nn.utils import rnn

from torchrl_ext import SyncDataCollector
from torchrl_ext.fusion.ir import schemas

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext.*(cannot see|keeps changing)")

COMPOSITES = {
    "where": lambda env: env.state[torch.where(env.age > 1)[0]].sum(),
    "argwhere": lambda env: torch.argwhere(env.age > 1).sum(),
    "one_hot": lambda env: F.one_hot(env.age).size(1),
    "repeat_interleave": lambda env: env.state.repeat_interleave(env.age % 2, 0).sum(),
    "narrow": lambda env: env.state.narrow(1, env.age[0] % 2, 2).sum(),
    "tensor_split": lambda env: env.state.tensor_split(env.age[:1] % 3)[1].sum(),
    "ctc_loss": lambda env: F.ctc_loss(
        env.state[:, None].log_softmax(-1),
        env.limit[None, :1] // 3,
        env.age[:1],
        env.age[:1] * 0 + 1,
    ),
}


@pytest.mark.parametrize("inference", [False, True], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize("name", COMPOSITES)
def test_an_op_whose_course_depends_on_values(name, inference):
    def build():
        return drift(reward=lambda env: total(env) + COMPOSITES[name](env)), linear_policy()

    with torch.inference_mode(inference):
        check_against_stock(build, batches=2, fuse="exact", tolerance=0)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_move_under_inference_mode(norm):
    class Normalizes(norm):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x.t()[None])[0].t()

    def build():
        return Drift(), actor(Normalizes(3, track_running_stats=True))

    check_against_stock(build, "fused", 3, between=after(1, lambda c: c.policy.eval()), fuse="auto")


def test_the_lengths_of_a_packed_sequence_are_guarded():
    class Reads(nn.GRU):
        def forward(self, x):
            packed = rnn.pack_padded_sequence(x[..., None], self.lengths, batch_first=True)
            return rnn.pad_packed_sequence(super().forward(packed)[0])[0].sum(0)

    def build():
        network = Reads(1, 3)
        network.lengths = torch.tensor([3, 3, 2, 1, 1])
        return Drift(), actor(network)

    shorten = after(1, lambda c: c.policy.module.lengths.copy_(torch.tensor([3, 2, 2, 2, 1])))
    check_against_stock(build, "fused", between=shorten, fuse="auto")


@pytest.mark.filterwarnings("ignore:.*(nested tensors|stock path)")
@pytest.mark.parametrize("padded", [False, True])
def test_a_transformer_takes_the_same_fast_path_as_untraced(padded):
    class Encodes(nn.TransformerEncoder):
        def forward(self, x):
            mask = torch.arange(3) > torch.arange(5)[:, None] if padded else None
            return super().forward(x[..., None] * torch.arange(4.0), None, mask)[..., 0]

    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        return Drift(), actor(Encodes(layer, 1).eval())

    path = "stock" if padded else "fused"
    check_against_stock(build, path, batches=2, fuse="exact", tolerance=0)


# Their values choose no size and no op: the kernel reads them as data, each time that it runs.
ONLY_DATA = {
    *("bag_size", "offsets", "offset2bag", "col_offsets", "col_offsets_hh", "col_offsets_ih"),
    *("philox_offset", "count", "counts", "state_steps", "cu_seqlens_k", "cu_seqlens_q"),
    *("seqlen_k", "max_seqlen", "min_seqlen", "cpu_nested_shape_example", "nested_strides"),
}
SEEN_OTHERWISE = {"repeats", "start"}  # Through a tag, and through `item`.


def test_every_tensor_argument_that_sounds_like_a_size_is_accounted_for():
    sounds = re.compile(
        "length|seqlen|size|offset|section|split|shape|stride|start|step|count|repeat"
    )
    names = {
        argument.name
        for schema in torch._C._jit_get_all_schemas()
        if torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
        for argument in schema.arguments
        if schema.name.startswith("aten::") and "Tensor" in str(argument.type)
    }
    known = schemas.SIZE_ARGUMENTS | ONLY_DATA | SEEN_OTHERWISE
    assert "lengths" in names and set(filter(sounds.search, names)) - known == set()


def write_through_row(env):
    row = env.table[env.clock]
    env.table.mul_(0.5)
    row[1:] += 1
    return row + env.table.sum(0)


def count_visit(env):
    env.table[env.clock % 7, env.clock % 3] += 1
    return env.table.sum(0)


LOOKUPS = {
    "row": lambda env: env.table[env.clock],
    "from the end": lambda env: env.table[-env.clock],
    "two": lambda env: env.table[env.clock, env.clock % 3],
    "last": lambda env: env.table.t()[None, ..., env.clock],
    "beside a tensor": lambda env: env.table[env.clock, env.limit[:3] % 3],
    "window": lambda env: env.table[env.clock : env.clock + 4].mean(0),
    "write through": write_through_row,
    "increment": count_visit,
}


def with_table(lookup, rows=100):
    def setup(env):
        env.table, env.clock = torch.rand(rows, 3), torch.tensor(0)

    def push(env, action):
        env.clock += 1
        env.state = action + lookup(env)

    return lambda: (drift(setup=setup, push=push), linear_policy())


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_tensor_as_an_index_needs_no_trace_for_each_value(name):
    ours, stock = check_against_stock(with_table(LOOKUPS[name]), "fused", fuse="auto")
    torch.testing.assert_close(ours.env.table, stock.env.table)


def test_a_row_that_the_step_keeps_still_follows_its_table():
    def keep(env):
        before = getattr(env, "row", env.table[0]) + 0
        env.row = env.table[env.clock % 2]
        return before

    check_against_stock(
        with_table(keep), "fused", between=lambda c, _: c.env.table.add_(1), fuse="auto"
    )


def test_an_index_out_of_range_raises_as_it_does_in_python():
    collector = SyncDataCollector(*with_table(LOOKUPS["row"], rows=9)(), frames_per_batch=60)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        collector.rollout()
