"""Random functions, made of what people write around an update, and the world that they use."""

import collections
import contextlib
import copy
import io
import linecache
import logging
import math
import random
import textwrap
import threading
import time
import warnings

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

from support.twins import Plain, assert_same
from torchrl_ext import fuse, resolve_device

OUR_FAULTS = ("tracing failed", "cannot see", "cannot be", "a replay of the step")
# Each may use the world `w` and the arguments `x`, `n`, `info` and `data`. `out` is the result.
FUSIBLE = [
    "loss = w.loss(x); w.optimizer.zero_grad(); loss.backward(); w.optimizer.step()",
    "loss = w.loss(x); loss.backward(); w.optimizer.step(); w.model.zero_grad(); out += [loss]",
    "loss = w.loss(x); loss.backward(); w.last = loss; w.history.append(loss.item())",
    "loss = w.loss(x); w.optimizer.zero_grad(False); loss.backward(); w.history.append(loss)",
    "w.loss(x).backward()",
    "w.optimizer.step()",
    "w.optimizer.zero_grad()",
    "nn.utils.clip_grad_norm_(w.model.parameters(), 0.5)",
    "out.append(w.model[0].weight.grad)",
    "w.model.requires_grad_(False); out.append(w.model(x)); w.model.requires_grad_(True)",
    "for a, b in zip(w.target.parameters(), w.model.parameters()): a.data.lerp_(b.data, 0.1)",
    "with torch.no_grad(): w.target[0].bias.mul_(0.9)",
    "with torch.no_grad(): out.append(w.target(x))",
    "out.append(w.model[0].bias.detach()[1:])",
    "w.optimizer.param_groups[0]['lr'] = 0.05 / (1 + n)",
    "w.step += 1",
    "w.total += x.mean().item()",
    "w.total = 0",
    "w.counts[1] -= 2; w.pair = (w.pair[1], w.pair[0] + 0.5)",
    "w.stats['mean'] = 0.9 * w.stats['mean'] + 0.1 * x.sum().item()",
    "w.stats = {'mean': x.sum().item(), 'row': x[0] * 2}",
    "w.stats['row'] = w.stats['row'] + 1",
    "out.append(w.stats)",
    "out.append((w.step // 2, w.step % 3, w.step / 4, -w.total, round(w.total, 1), 0.9 ** w.step))",
    "out.append(x * w.gain + n)",
    "out.append(isinstance(w.step, int) and isinstance(w.history, list))",
    "out.append(w.gain * np.float64(n + 1))",
    "w.recent.append(n)",
    "w.history.append(record := {'n': n}); record['x'] = x[0] + 1; out.append(record)",
    "w.h = w.h * 0.5 + x[0]",
    "w.h += 1",
    "w.g = w.table[0]",
    "w.table = w.table * 0.5",
    "w.g = w.h if w.model[0].weight.grad is None else w.model[0].weight.grad[0]",
    "w.h.data.mul_(0.5)",
    "w.h, w.g = w.g, w.h",
    "w.g = w.h; w.h = w.h - 1",
    "out.append(w.h)",
    "out.append(w.h[1:])",
    "old = w.h; w.h = old + 1; out.append(old)",
    "w.table[1] = x[0]",
    "w.kept = x",
    "w.table[n % 3] = x[0]",
    "out.append(w.table[n % 3])",
    "out.append(x[n % 2 : n % 2 + 2] * 2)",
    "w.history += [x.sum().item()]",
    "w.note = {'row': x[0] * 2, 'sum': x.sum().item()}",
    "w.note = {'row': x[0], 'weights': w.model[0].bias.expand(2, 4)}",
    "out.append(w.note['row'] + 1)",
    "for p, q in zip(w.target.parameters(), w.model.parameters()): p.data = (p.data + q.data) / 2",
    "w.model[0].bias.data = w.model[0].bias.data.clamp(-0.3, 0.3)",
    "out.append(w.kept.sum())",
    "x *= 0.5",
    "x.data.add_(1)",
    "flat = x.reshape(-1); flat -= 1",
    "out.append(x)",
    "out.append(x[1:].t())",
    "y = x + 1; out += [y, y[0], y.t()]",
    "out.append((x.sum(0) * 2).expand(2, 3))",
    "out.append(x.is_contiguous())",
    "out.append(torch.randn_like(x))",
    "out.append(torch.rand(2, generator=w.generator))",
    "out.append(x.long().to(torch.uint8) / (n % 2 * 300 + 1))",
    "info['sum'] += x.sum().item()",
    "info['x'] = x * 3",
    "data['value'] = data['obs'].sum(-1)",
    "data['obs'].mul_(0.5)",
    "out.append(data.select('obs'))",
    "out.append(w.buffer.sample())",
    "w.buffer.extend(x.detach() + 1)",
    "print('step', w.step, f'{n:03d}')",
    "logger.warning('step %d', w.step)",
    "warnings.warn('high')",
]
AWKWARD = [
    "out.append(w.loss(x))",
    "w.history.append(w.loss(x))",
    "w.alpha = w.model[2].bias.exp()",
    "(w.alpha * w.loss(x)).sum().backward()",
    "w.table[0] = w.model(x).sum()",
    "out.append(torch.autograd.grad(w.loss(x), w.model[0].bias, create_graph=True)[0])",
    "w.model[0].bias.register_hook(torch.neg)",
    "w.model[2].requires_grad_(not w.model[2].bias.requires_grad)",
    "w.h.data = w.h + 1",
    "x.data = x + 1",
    "x.unsqueeze_(0).squeeze_(0).t_().t_()",
    "with w.lock: w.step += 1",
    "w.flags.add(len(w.flags))",
    "out.append(len(w.history))",
    "out.append(next(w.ticks))",
    "out.append(random.random())",
    "out.append(type(w.total) is float)",
    "out.append(type(n) in (int, float))",
    "out.append(f'{w.step}'.zfill(4))",
    "out.append({'task0': 1}.get(f'task{n % 2}'))",
    "out.append(math.floor(w.gain * 7) + (w.step << 1))",
    "out.append(1 / (n % 5))",
    "out.append(x.tolist())",
    "out.append(len(w.buffer))",
    "w.step = w.step * 100_003 + 1",
    "out.append(float(x.sum()))",
    "out.append(np.mean([x.sum().item(), w.gain]))",
    "out.append(x.detach().numpy().copy().sum().item())",
    "out.append(x[np.random.randint(4, size=2)] + 1)",
    "w.gain = 1 + math.cos(w.gain + x.sum().item()) / 2",
    "w.total += divmod(n, 3)[1] + (time.time() > 0)",
    "loss = w.loss(x); out.append(math.exp(-loss.item())); loss.backward(); w.optimizer.step()",
    "loss = w.loss(x); loss = loss * random.random(); w.model.zero_grad(); loss.backward()",
    "loss = w.loss(x); w.flags.add(len(w.flags)); loss.backward(); out.append(loss)",
    "loss = w.loss(x); a = loss.detach().numpy(); loss.backward(); out.append(float(a * 2))",
    "loss = w.loss(x)\nif not math.isfinite(loss.item()): return out\nloss.backward()",
    "for row in x:\n  if float(row[0]) > 1: break\n  w.loss(row).backward(); w.optimizer.step()",
    "a = w.h.numpy(); w.h.mul_(0.5); out.append(a.tolist())",
    "raise KeyError(n)",
    "try: out += [w.table[n % 4] + 1]\nexcept IndexError: w.step += 1\nfinally: w.total += 1",
    "with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()): print(n)",
]
CONDITIONS = [*[None] * 7, "n % 2", "n == 9", "w.step % 3 == 1", "x[0, 0] > 0", "w.flag"]
BETWEEN = [
    *["pass"] * 14,
    "w.gain *= 0.9",
    "w.step += 1",
    "w.total = 0",
    "w.flag = not w.flag",
    "w.history = []",
    "w.history.clear()",
    "w.optimizer.zero_grad()",
    "w.loss(torch.ones(3)).backward()",
    "w.model[0].bias.grad = None if n % 3 else torch.ones(4)",
    "w.model[0].bias.grad = torch.ones(8)[n % 2 :: 2]",
    "n > 6 and w.model.share_memory()",
    "w.g = torch.ones(3)",
    "w.optimizer.param_groups[0]['lr'] *= 0.9",
    "w.model.train(not w.model.training)",
    "w.h = torch.ones(3)",
    "w.note = {'row': torch.ones(n % 3 + 1)}",
    "w.g = w.target[2].weight.detach()[0, :3]",
    "w.h = w.model(torch.ones(3)).expand(3) * 1",
    "w.buffer.empty()",
    "w.buffer.extend(torch.ones(2, 3))",
    "w.buffer.append_transform(lambda rows: rows + w.step)",
    "spoil(result)",
    "spoil(x)",
    "descend(result)",
    "descend(w.history)",
]
ARGUMENTS = [
    *["torch.randn(ROWS, 4, 3)"] * 4,
    "torch.randn(ROWS, 3, 4).mT",
    "torch.randn(ROWS, 4, 5)[..., 1:4]",
    "torch.randn(ROWS, 1, 3).expand(ROWS, 4, 3)",
    "torch.randn(ROWS, 4, 3) * w.model[2].bias",
    "w.rows[:ROWS]",
]
CALLS = [
    *["f(x[0], n, info, data)"] * 4,
    "f.repeat(ROWS, x[0], n, info, data)",
    "f.map(x, n, info, data)",
]


class World:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.target = copy.deepcopy(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02, momentum=0.5)
        self.step, self.total, self.gain, self.flag = 0, 0, 1.0, False
        self.counts, self.pair, self.stats = [0, 0], (0.0, 1.0), {"mean": 0.0, "row": torch.ones(3)}
        self.history, self.recent, self.flags = [], collections.deque(maxlen=2), set()
        self.h, self.g, self.table, self.kept = (
            torch.randn(*s) for s in [[3], [3], [3, 3], [4, 3]]
        )
        self.rows, self.last, self.alpha = torch.randn(3, 4, 3), None, torch.ones(1)
        self.note = {"row": torch.ones(3)}
        self.lock, self.ticks = threading.Lock(), iter(range(10**6))
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(1)
        self.buffer = ReplayBuffer(
            storage=LazyTensorStorage(16, device=self.h.device), batch_size=2
        )
        self.buffer.extend(torch.randn(4, 3))

    def loss(self, x):
        return (self.model(x) - 1).square().mean()


def draw_program(seed, awkward=0.3):
    """The source of a function, and the lines of a script that calls it."""
    draw = random.Random(seed)
    pieces = draw.choices(FUSIBLE, k=draw.randint(1, 5))
    for _ in range(int(awkward + 1 - draw.random())):
        pieces.insert(draw.randint(0, len(pieces)), draw.choice(AWKWARD))
    lines = []
    for piece in pieces:
        condition = draw.choice(CONDITIONS)
        lines.append(f"if {condition}:\n{textwrap.indent(piece, '  ')}" if condition else piece)
    arguments, calls = draw.choices(ARGUMENTS, k=2), draw.choices(CALLS, k=2)
    between = draw.choices(BETWEEN, k=3)
    script = []
    for n in range(16):
        late = n > 11
        line = f"n = {n}; x = {arguments[late and n % 2]}; result = {calls[late]}"
        script += [line.replace("ROWS", "3"), draw.choice([*between, "pass", "pass"])]
    return source_of(lines), script


def source_of(lines):
    body = "\n".join(["out = []", *lines, "return out"])
    return "def f(x, n, info, data):\n" + textwrap.indent(body, "  ")


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict | TensorDict):
        for item in value if isinstance(value, list | tuple) else value.values():
            yield from tensors_in(item)


def spoil(value):
    """Write into all that a call has given, which shows what else lies in the same memory."""
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.detach().mul_(0.5)


def descend(value):
    for tensor in tensors_in(value):
        if tensor.requires_grad:
            tensor.sum().backward()


class Run:
    """One world, in which the function is called plainly or through `wrap`."""

    def __init__(self, source, wrap, readable=False):
        torch.manual_seed(0)
        self.records = []
        logger = logging.Logger("run")
        logger.addHandler(handler := logging.Handler())
        handler.emit = lambda r, kept=self.records: kept.append(
            (r.getMessage(), r.funcName, r.lineno)
        )
        self.scope = {**globals(), "__name__": "program", "w": World(), "logger": logger}
        self.scope.update(info={"sum": 0.0}, data=TensorDict(obs=torch.randn(4, 3), batch_size=4))
        self.scope.update(result=None, x=None, math=math, np=np, time=time)
        path = f"<program {hash(source)}>" if readable else "<string>"
        if readable:  # As a notebook keeps its cells.
            linecache.cache[path] = len(source), None, source.splitlines(True), path
        exec(compile(source, path, "exec"), self.scope)
        self.function = self.scope["f"] = wrap(self.scope["f"])
        self.default = resolve_device(torch.get_default_device()).default_generator()
        self.generators = self.default.get_state(), random.Random(0).getstate()
        self.numpy = np.random.RandomState(0).get_state()
        self.held, self.versions = collections.deque(maxlen=6), {}

    def execute(self, line):
        """Run a line of the script, and describe all that there is afterwards."""
        self.default.set_state(self.generators[0])
        random.setstate(self.generators[1])
        np.random.set_state(self.numpy)
        error = None
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            warnings.simplefilter("always")
            try:
                exec(line, self.scope)
            except Exception as raised:
                error = type(raised)
        self.generators = self.default.get_state(), random.getstate()
        self.numpy = np.random.get_state()
        told = [(str(w.message), w.lineno) for w in caught if str(w.message) == "high"]
        return self._describe(), error, printed.getvalue(), told, list(self.records)

    def _describe(self):
        w, scope = self.scope["w"], self.scope
        parameters = [*w.model.parameters(), *w.target.parameters()]
        world = {k: v for k, v in vars(w).items() if isinstance(v, int | float | tuple | set)}
        holdable = {k: v for k, v in vars(w).items() if isinstance(v, torch.Tensor | list | dict)}
        holdable |= {name: scope[name] for name in ("x", "result", "info", "data")}
        holdable["gradients"] = [each.grad for each in parameters]
        self.held.append([holdable, list(tensors_in(holdable))])
        world |= {
            "held": list(self.held),
            "parameters": parameters,
            "optimizer": w.optimizer.state_dict(),
            "recent": list(w.recent),
            "stored": w.buffer.storage[:].clone() if len(w.buffer) else None,
            "others": (w.lock.locked(), w.ticks.__length_hint__(), torch.is_grad_enabled()),
            "draws": [
                hash(bytes(g.numpy())) for g in (self.generators[0], w.generator.get_state())
            ],
            "python's draws": (hash(self.generators[1]), self.numpy[2]),
        }
        return self._view(world, {}, {})

    def _view(self, value, seen, storages):
        """Containers and memory are numbered as they are met, so sharing has to be the same."""
        if isinstance(value, torch.Tensor):
            first = storages.setdefault(value.data_ptr() and value.untyped_storage()._cdata, value)
            place = [id(each) for each in storages.values()].index(id(first))
            offset = value.storage_offset() - first.storage_offset()
            strides = [s for s, size in zip(value.stride(), value.shape, strict=True) if size > 1]
            _, known = self.versions.setdefault(id(value), (value, value._version))
            self.versions[id(value)] = value, value._version
            flags = value.requires_grad, value.is_leaf
            rise = value._version - known if isinstance(value, nn.Parameter) else None
            return value.detach().clone(), place, offset, strides, flags, rise
        if isinstance(value, list | tuple | dict | TensorDict):
            if not isinstance(value, tuple) and id(value) in seen:
                return "container", seen[id(value)][0]
            seen.setdefault(id(value) if not isinstance(value, tuple) else None, (len(seen), value))
            items = enumerate(value) if isinstance(value, list | tuple) else value.items()
            return type(value), {key: self._view(item, seen, storages) for key, item in items}
        return type(value), value


def check_program(source, script, readable=False):
    """Returns the reason in the last call's plan."""
    plain, ours = Run(source, Plain), Run(source, fuse, readable)
    for i, line in enumerate(script):
        try:
            assert_same(ours.execute(line), plain.execute(line))
            assert not any(words in ours.function.plan.reason for words in OUR_FAULTS)
        except AssertionError as error:
            lines = "\n".join(each for each in script[: i + 1] if each != "pass")
            error.add_note(f"{ours.function.plan}\n{source}\n{lines}")
            raise
    return ours.function.plan.reason
