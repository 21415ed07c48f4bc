"""One awkward line costs one line: both passes and the optimiser's step are still replayed."""

import contextlib
import copy
import dataclasses
import math
import random
import sys
import time
import traceback
import types

import numpy as np
import pytest
import torch
from support.twins import Learner, assert_same, compare
from torch.distributions import Normal
from torch.optim import lr_scheduler
from torchrl._utils import timeit
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_ext import fuse
from torchrl_ext.jit.audit import Audit

pytestmark = pytest.mark.usefixtures("uncompiled", "ample_allowance")

CALLS, WATCHED = 30, 4
IDIOMS = {}


class Agent(Learner):
    def __init__(self):
        super().__init__(lr=0.01)
        self.data, self.notes = torch.randn(64, 3), {}

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    weight: float


class Rows:
    def __init__(self, x):
        self.x, self.mask = x, None


def idiom(arguments=lambda me, i: (torch.randn(5, 3),)):
    return lambda build: IDIOMS.setdefault(build.__name__, (build, arguments))


@contextlib.contextmanager
def counting_python(counts):
    """Gains an item for each forward pass, backward pass and step that Python runs."""

    def on_event(frame, event, argument):
        if event == "call" and frame.f_code.co_name in ("forward", "backward", "step"):
            module = frame.f_globals["__name__"]
            if module.startswith("torch.") and "scheduler" not in module:
                counts.append(frame.f_code.co_qualname)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def check(build, arguments):
    def script(wrap):
        random.seed(0)
        np.random.seed(0)
        function, results = wrap(build(me := Agent())), []
        for i in range(CALLS):
            given = arguments(me, i)
            counts.append([])
            with counting_python(counts[-1]) if i >= CALLS - WATCHED else contextlib.nullcontext():
                results.append(function(*given))
        results = [each.tolist() if type(each) is np.ndarray else each for each in results]
        return results, me.state(), me.notes, random.random(), np.random.rand()

    counts = []
    (function,) = compare(script, paths=("fused", "split"))
    assert all(counts[CALLS - WATCHED : CALLS])
    assert sum(map(bool, counts[-WATCHED:])) <= 1, (counts[-WATCHED:], function.plan)  # An audit.
    return function.plan


@idiom(lambda me, i: (me.optimizer.param_groups[0]["lr"].mul_(0.97), torch.randn(5, 3))[1:])
def rate_in_a_tensor(me):
    me.optimizer = torch.optim.AdamW(me.model.parameters(), torch.tensor(0.01))
    return me.update


@idiom()
def float_before_the_step(me):
    def update(x):
        me.optimizer.zero_grad()
        me.loss(x).backward()
        norm = float(torch.nn.utils.clip_grad_norm_(me.model.parameters(), 1.0))
        if math.isfinite(norm):
            me.optimizer.step()
        return norm

    return update


@idiom()
def rate_that_adapts_within_bounds(me):
    me.notes["rate"] = 0.01

    def update(x):
        loss = me.loss(x)
        rate = me.notes["rate"] * float(loss.detach())
        me.optimizer.param_groups[0]["lr"] = me.notes["rate"] = min(0.02, max(rate, 0.005))
        me.descend(loss)
        return me.notes["rate"]

    return update


@idiom()
def math_and_numpy_before_the_backward_pass(me):
    me.notes["means"] = []

    def update(x):
        loss = me.loss(x)
        me.notes["means"] += [float(np.mean([loss.item(), math.exp(-loss.item())]))]
        return me.descend(loss * random.uniform(0.5, 1) * np.random.rand())

    return update


@idiom()
def early_stop_on_an_array(me):
    def update(x):
        divergences = []
        for half in np.random.permutation(5).reshape(5, 1)[:2]:
            loss = me.loss(x[half])
            with torch.no_grad():
                divergence = loss.tanh().cpu().numpy()
                divergences.append(divergence)
            if divergence > 2:
                break
            me.descend(loss)
        return float(np.mean(divergences))

    return update


@idiom()
def mean_of_losses_in_a_lambda(me):
    return lambda x: float(np.mean([me.update(half).item() for half in x.chunk(2)]))


@idiom(lambda me, i: (torch.randn(5, 3), i))
def arithmetic_on_the_step(me):
    def update(x, step):
        epoch, rest = divmod(step, 7)
        return me.descend(me.loss(x) * math.cos(step / 50)), epoch, rest

    return update


@idiom()
def clock_around_each_part(me):
    me.seconds = []

    def update(x):
        start = time.perf_counter()
        loss = me.loss(x)
        middle = time.time()
        me.descend(loss)
        me.seconds.append((time.perf_counter() - start, middle))
        return len(me.seconds)

    return update


def count_timings(me, i):
    me.notes[i] = timeit._REG.get("descend", [0] * 3)[2]
    return (torch.randn(5, 3),)


@idiom(count_timings)
def timers_as_blocks(me):
    me.seconds, me.notes["timed"] = 0.0, 0
    timeit.erase()

    @contextlib.contextmanager
    def timer():
        start = time.perf_counter()
        yield
        me.seconds += time.perf_counter() - start
        me.notes["timed"] += 1

    def update(x):
        with timer():
            loss = me.loss(x)
        with timeit("descend"):
            me.descend(loss)

    return update


@idiom()
def metrics_in_a_new_dict(me):
    def update(x):
        loss = me.update(x)
        me.notes["last"] = {"loss": loss, "text": f"{loss.item():.2f}"}

    return update


@idiom(lambda me, i: (np.random.permutation(64)[:5], np.float32(1 + i / 9), np.int64(i)))
def numpy_in_and_out(me):
    def update(index, weight, row):
        errors = me.model(me.data[index])[:, 0] - me.data[index, 0] + me.data[row, 0]
        me.descend(weight * errors.square().mean())
        return errors.detach().abs().numpy()

    return update


@idiom(lambda me, i: ({"x": np.random.randn(5, 3), "y": np.random.randn(5, 3)},))
def numpy_batch(me):
    return lambda batch: me.update(
        torch.FloatTensor(batch["x"] * 2) + torch.as_tensor(batch["y"], dtype=torch.float32)
    )


@idiom(lambda me, i: ())
def numpy_draws_the_rows(me):
    generator = np.random.default_rng(0)
    return lambda: me.descend(me.loss(me.data[generator.integers(64, size=5)]))


@idiom(lambda me, i: (Batch(torch.randn(5, 3), i / 9), Rows(torch.randn(5, 3))))
def instances_as_batches(me):
    return lambda batch, rows: me.descend(me.loss(batch.x + rows.x) * batch.weight)


@idiom(lambda me, i: (i,))
def rows_and_slices_by_a_changing_int(me):
    me.notes["losses"] = torch.zeros(CALLS)

    def update(i):
        me.notes["losses"][i] = me.update(me.data[i : i + 5] + me.data[i])

    return update


@idiom(lambda me, i: (8 + i,))
def bound_of_a_draw(me):
    return lambda size: me.update(me.data[torch.randint(size, (5,))])


@idiom()
def length_of_a_buffer(me):
    buffer = ReplayBuffer(storage=LazyTensorStorage(64), batch_size=5)

    def update(x):
        buffer.add(x[0])
        return None if len(buffer) < 3 else me.update(buffer.sample())

    return update


@idiom(lambda me, i: (torch.randn(5, 3), me.notes.setdefault("losses", [])))
def list_of_the_caller(me):
    def update(x, losses):
        loss = me.loss(x)
        losses.append(loss.item())
        me.descend(loss)

    return update


def log_elsewhere(me, i):
    me.notes["returns"].append(i / 2)
    return (torch.randn(5, 3),)


@idiom(log_elsewhere)
def logger_that_others_use_too(me):
    me.notes.update(returns=[], losses=[])
    return lambda x: me.notes["losses"].append(me.update(x).item())


def act_and_draw(me, i):
    me.notes[i] = [(each.shape, each.requires_grad) for each in (me.last.loc, me.last.scale)]
    with torch.no_grad():
        me.spread(torch.randn(1, 3))
    return (torch.randn(5, 3),)


@idiom(act_and_draw)
def distribution_kept_from_acting(me):
    me.model.scale = torch.nn.Parameter(torch.ones(1))
    me.optimizer.add_param_group({"params": [me.model.scale]})

    def spread(x):
        me.last = Normal(me.model(x), me.model.scale)
        return me.last

    me.spread = spread
    spread(me.data)
    return lambda x: me.descend(-me.spread(x).log_prob(x[:, :1]).mean())


def keep_the_target(me, i):
    me.notes[i] = me.target.state_dict()  # It stays in the memory that the target has now.
    return (torch.randn(5, 3),)


@idiom(keep_the_target)
def soft_update_by_data(me):
    me.target = copy.deepcopy(me.model)

    def update(x):
        me.descend((me.model(x) - me.target(x).detach() - 1).square().mean())
        for slow, fast in zip(me.target.parameters(), me.model.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        me.model[0].bias.data = me.model[0].bias.data.clamp(-0.2, 0.2)

    return update


@idiom()
def weights_in_shared_memory(me):
    me.model.share_memory()
    return me.update


@idiom()
def awkward_line_in_a_helper(me):
    class Reporter(torch.nn.Module):
        @torch.enable_grad()
        def forward(self, x):
            me.notes["texts"] = [str(round(me.update(x).item(), 2)).zfill(8)]

    reporter = Reporter()
    return lambda x: reporter(x * 2)


@pytest.mark.parametrize("name", IDIOMS)
def test_an_update_is_replayed_with(name):
    check(*IDIOMS[name])


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 7, 0.5),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [5, 20]),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.95),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o, 50, 2),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / math.sqrt(1 + step)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 50),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 9),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, 50),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.02, 6),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=4),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 50)], [5]
    ),
}


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_update_is_replayed_with_a_scheduler(name, rate):
    def build(me):
        me.optimizer = torch.optim.SGD(me.model.parameters(), rate(0.02), momentum=0.9)
        scheduler = SCHEDULERS[name](me.optimizer)

        def update(x):
            loss = me.update(x)
            scheduler.step(*[loss] if name == "plateau" else [])
            return scheduler.get_last_lr()

        return update

    check(build, lambda me, i: (torch.randn(5, 3),))


def test_a_rare_path_runs_plainly_and_the_others_as_one_graph(tmp_path):
    def build(me):
        def update(x, step):
            loss = me.loss(x)
            if step % 12 == 11:
                (tmp_path / "log").write_text(str(loss.item()))
            return me.descend(loss)

        return update

    plan = check(build, lambda me, i: (torch.randn(5, 3), i))
    assert plan.path == "fused" and "test_idioms.py:" in plan.obstacles[0]


def test_each_obstacle_has_its_own_line():
    me, first = Agent(), sys._getframe().f_lineno

    @fuse
    def update(x):
        start = time.time()
        loss = me.update(x * np.random.rand())
        return loss.numpy(), start

    for _ in range(8):
        update(torch.randn(5, 3))
    lines = sorted(each.split()[0].rstrip(":") for each in update.plan.obstacles)
    assert lines == [f"test_idioms.py:{first + i}" for i in (4, 5, 6)]


def test_an_error_in_a_piece_names_the_users_line():
    me = Agent()

    @fuse
    def update(x):
        time.time()
        return me.update(x)

    for _ in range(8):
        update(torch.randn(5, 3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        update(torch.randn(5, 4))
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert ("update", "return me.update(x)") in [(each.name, each.line) for each in frames]


def test_a_backward_pass_that_no_callback_can_join_runs_plainly():
    def script(wrap):
        me, seen = Agent(), set()

        @wrap
        def update(x):
            loss = me.loss(x)
            seen.add(len(seen))
            return me.descend(loss)

        return [update(torch.randn(5, 3)) for _ in range(CALLS)], me.state(), seen

    (function,) = compare(script, paths=("split",))
    assert "before its backward pass" in function.plan.reason


def test_map_takes_any_number_of_rows():
    def script(wrap):
        update = wrap((me := Agent()).update)
        return [update.map(torch.randn(count, 5, 3)) for count in range(2, 14)], me.state()

    compare(script)


def test_repeat_and_map_of_a_split_function():
    def script(wrap):
        random.seed(0)
        me = Agent()
        update = wrap(lambda x: me.update(x * random.random()))
        return update.repeat(9, me.data), update.map(me.data.view(8, 8, 3)), me.state()

    compare(script, paths=("split",))


def test_what_others_add_to_shared_weights_during_an_audit_stays():
    me, others = Agent(), types.SimpleNamespace(added=0)
    me.model.share_memory()
    me.optimizer = torch.optim.SGD(me.model.parameters(), 0.0)
    bias = me.model[2].bias
    start, memory = bias.item(), bias.detach().numpy()  # As another process sees it.
    update = fuse(me.update)

    def meanwhile(plain):
        def judge(*args):
            memory[0] += 1
            others.added += 1
            return plain(*args)

        return judge

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Audit, "_judge", meanwhile(Audit._judge))
        for _ in range(40):
            update(torch.randn(5, 3))
    assert others.added and update.plan.path == "fused" and bias.is_shared(), update.plan
    assert_same(bias.item(), start + others.added)
