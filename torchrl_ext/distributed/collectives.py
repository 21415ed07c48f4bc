"""The collectives that the trainer needs beyond those of `Ranks`. Every rank has to call each."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import RunError, UsageError


def bind_sum(ranks: Ranks, source: Tensor, target: Tensor) -> Callable[[], None]:
    """A function that writes the ranks' sum of `source` into `target`, to be called many times."""
    if ranks._shared_sum is not None and source.is_cpu:
        return ranks._shared_sum.bind(source, target)

    def add_up() -> None:
        ranks._in_place(ranks._all_reduce, target.copy_(source))

    return add_up


def adopt_rank_zero(ranks: Ranks, tensors: list[Tensor]) -> None:
    """Give every rank the values of rank 0, in one collective. The tensors have one dtype."""
    if ranks.world_size > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        # A sum with zeros is a broadcast, and can take the quick way through shared memory.
        ranks._in_place(ranks._all_reduce, flat.zero_() if ranks.rank else flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def broadcast_bytes(ranks: Ranks, content: bytes, source: int = 0) -> bytes:
    """Every rank gets the bytes of `source`."""
    if ranks.world_size == 1:
        return content
    size = int(ranks.sum(torch.tensor(len(content) if ranks.rank == source else 0)))
    buffer = bytearray(content if ranks.rank == source else size)
    if size:
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        ranks._in_place(lambda value, group: dist.broadcast(value, source, group), tensor)
    return bytes(buffer)


def gather_bytes(ranks: Ranks, content: bytes) -> list[bytes]:
    """Rank 0 gets the bytes of every rank; the others get nothing."""
    if ranks.world_size == 1:
        return [content]
    sizes = ranks.sum(torch.eye(ranks.world_size, dtype=torch.int64)[ranks.rank] * len(content))
    mine = torch.frombuffer(bytearray(content.ljust(int(sizes.max()) + 1)), dtype=torch.uint8)
    parts = [torch.empty_like(mine) for _ in sizes] if ranks.rank == 0 else None
    ranks._in_place(lambda value, group: dist.gather(value, parts, 0, group), mine)
    pairs = zip(parts or (), sizes, strict=False)
    return [part[: int(size)].numpy().tobytes() for part, size in pairs]


def call_on_rank_zero(ranks: Ranks, function: Callable[[], bytes]) -> bytes:
    """Call a function on rank 0 alone. All get its result, or the mistake that it found."""
    reply = b""
    if ranks.rank == 0:
        try:
            reply = b"+" + function()
        except UsageError as error:
            reply = b"-" + str(error).encode(errors="replace")
    reply = broadcast_bytes(ranks, reply)
    if reply.startswith(b"-"):
        raise UsageError(reply[1:].decode())
    return reply[1:]


def first_problem(ranks: Ranks, problem: str) -> str:
    """That of the first rank which has one, on all ranks; or "" if none has."""
    if ranks.world_size == 1:
        return problem
    flags = ranks.sum((torch.arange(ranks.world_size) == ranks.rank) * len(problem)).nonzero()
    if not len(flags):
        return ""
    source = int(flags[0])
    text = broadcast_bytes(ranks, problem.encode(errors="replace"), source).decode()
    return f"On rank {source}: {text}" if source else text


def check_equal(ranks: Ranks, tensors: list[Tensor], what: str) -> str:
    """Stop unless every rank holds the same bits. Returns their digest."""
    digest = hashlib.sha256()
    for tensor in tensors:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        digest.update(flat.view(torch.uint8).numpy().data)
    marks = torch.zeros(ranks.world_size, dtype=torch.int64)
    marks[ranks.rank] = int.from_bytes(digest.digest()[:6])
    marks = ranks.sum(marks)
    if odd := (marks != marks[0]).nonzero().flatten().tolist():
        raise RunError(f"The {what} of ranks {odd} have drifted from those of rank 0.")
    return digest.hexdigest()
