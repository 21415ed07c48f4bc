"""Logged episodes as the frames of `frames.py`, checked, and shared out among the ranks."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from collections.abc import Iterator

import torch
from torchrl.data import Categorical, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.frames import LARGEST_UNSCALED
from torchrl_ext.algorithms.replay.logged_actions import LoggedActions
from torchrl_ext.datasets import format_of
from torchrl_ext.datasets.columns import Column, action_columns, observation_columns
from torchrl_ext.datasets.log import NEXT, REWARDS, TERMINALS, TIMEOUTS, Piece
from torchrl_ext.datasets.units import refuse_scaled_observations, refuse_scaled_rewards
from torchrl_ext.distributed.collectives import broadcast_bytes, first_problem
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent

FLAG = Categorical(2, (1, 1), dtype=torch.bool)
MOST_NAMES_SHOWN = 12
JITTER = 0.1  # A sensor that is read again may differ by this share of the step's own change.


def episodes(source: str, agent: Agent, env: EnvBase, ranks: Ranks) -> Iterator[Data]:
    """This rank's share, in order: an episode, or a piece of a long one, at a time.

    Every rank has to call it. It checks the whole log before it returns.
    """
    return iter(Demonstrations(source, agent, env, ranks))


class Demonstrations:
    """A log that every rank has read through, and found sound. Iterating reads it again.

    Args:
        source: FILE.npz or minari:DATASET_ID.
        agent: Says what a frame holds.
        env: Has the specs.
        ranks: Each has to make one.
        acting_only: Give only the observations that it takes to act, "sample" and "done".

    Attributes:
        count: The frames of this rank's share.
        digest: Of all that is read of the log.
    """

    def __init__(
        self, source: str, agent: Agent, env: EnvBase, ranks: Ranks, acting_only: bool = False
    ) -> None:
        self._ranks, self.digest, problem = ranks, "", ""
        try:
            self._reader = _Reader(source, agent, env, acting_only)
            self._survey()
        except UsageError as error:
            problem = str(error)
        _agree(ranks, source, problem, self.digest)
        if ranks.rank == 0:
            for note in self._reader.notes():
                warnings.warn(f"torchrl_ext: {source}: {note}", stacklevel=2)

    def __iter__(self) -> Iterator[Data]:
        owners = iter(self._owned)
        is_mine = next(owners)
        for frames in self._reader.frames():
            ends = (frames["done"][:, 0].nonzero()[:, 0] + 1).tolist()
            start = 0
            for end in ends:
                if is_mine:
                    yield {name: values[start:end] for name, values in frames.items()}
                start, is_mine = end, next(owners, False)
            if is_mine and start < len(frames["done"]):
                yield {name: values[start:] for name, values in frames.items()}

    def _survey(self) -> None:
        """Each episode goes to the rank with the fewest frames. If they are too few, to all."""
        ranks, seen, ends = self._ranks, 0, [0]
        for frames in self._reader.frames():
            ends += (frames["done"][:, 0].nonzero()[:, 0] + 1 + seen).tolist()
            seen += len(frames["done"])
        if not seen:
            raise UsageError(f"{self._reader.source} has no step whose next observation is known.")
        self.digest = self._reader.digest()
        loads, self._owned = [0] * ranks.world_size, []
        for start, end in itertools.pairwise(ends):
            owner = loads.index(min(loads)) if len(ends) > ranks.world_size else ranks.rank
            loads[owner] += end - start
            self._owned.append(owner == ranks.rank)
        self.count = loads[ranks.rank]


def _agree(ranks: Ranks, source: str, problem: str, digest: str) -> None:
    """Nodes may have different files, or some none. All stop with the first rank's problem."""
    problem = first_problem(ranks, problem)
    if not problem and broadcast_bytes(ranks, digest.encode()) != digest.encode():
        problem = f"{source} differs between the ranks. Give each node the same copy."
    if problem := first_problem(ranks, problem):
        raise UsageError(problem)


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first.float() - second.float()).abs().reshape(len(first), -1).sum(1)


class _Reader:
    """Turns the pieces of a log into frames."""

    def __init__(self, source: str, agent: Agent, env: EnvBase, acting_only: bool) -> None:
        refuse_scaled_observations(env)
        self.source, self._log = source, format_of(source).log(source)
        self._observations, self._acting_only = agent.observations, acting_only
        self._actions = LoggedActions(agent.head)
        self._columns: dict[object, tuple[str, Column]] = {}
        self._names = agent.acting_names if acting_only else agent.observations.names
        self._choose_observations(env)
        self._action_keys = agent.action_keys
        for key, column in action_columns(env).items():
            self._need(("action", key), column)
        for name in (TERMINALS, TIMEOUTS):
            if name in self._log.names:
                self._need(name, Column((name,), FLAG))
        if not acting_only:
            refuse_scaled_rewards(env)
            self._need("reward", Column((REWARDS,), Unbounded((1, 1))))
            self._need(TERMINALS, Column((TERMINALS,), FLAG))
            if not self._has_next:
                why = " Without next observations, only that tells where episodes were cut off."
                self._need(TIMEOUTS, Column((TIMEOUTS,), FLAG), why)
        elif agent.actor.hidden_state_size and TIMEOUTS not in self._columns:
            why = " A recurrent policy has to know where episodes end."
            self._need(TERMINALS, Column((TERMINALS,), FLAG), why)

    def frames(self) -> Iterator[Data]:
        """Of each piece. Whether its last step ends an episode can depend on the next piece."""
        self._hashes = {name: hashlib.sha256() for name, _ in self._columns.values()}
        self._steps = self._clipped = self._jumps = 0
        pieces = map(self._convert, self._log.pieces(list(self._hashes)))
        if self._acting_only:
            yield from pieces
            return
        for frames, following in itertools.pairwise(itertools.chain(pieces, [None])):
            assert frames is not None
            yield self._link(frames, following or frames)

    def digest(self) -> str:
        """After `frames` has come to its end, as for `notes`."""
        return hashlib.sha256(b"".join(x.digest() for x in self._hashes.values())).hexdigest()

    def notes(self) -> Iterator[str]:
        yield from self._log.notes
        if 2 * self._jumps > self._steps:
            yield (
                f"after {self._jumps:,} of its {self._steps:,} steps, the following row does not "
                "begin where the step has led. Each ends an episode, which leaves little to n-step "
                "returns and hindsight. Keep the rows in order, or leave out the next observations."
            )
        if self._clipped:
            yield (
                f"the actions of {self._clipped:,} of its {self._steps:,} steps lie outside the "
                "policy's bounds, and are clipped to them. They have to be in the env's own units."
            )

    def _choose_observations(self, env: EnvBase) -> None:
        observations, columns = self._observations, observation_columns(env)
        following = {}
        for name in self._names:
            column = columns[name]
            if name not in observations.normalizers:
                column = column._replace(largest=LARGEST_UNSCALED)
            is_only_a_mask = name not in observations.inputs.actor and self._acting_only
            if not is_only_a_mask or set(column.names) & set(self._log.names):
                self._need(f"now.{name}", column)
            following[name] = column._replace(names=tuple(NEXT + x for x in column.names))
        names = {name for column in following.values() for name in column.names}
        self._has_next = not self._acting_only and bool(names & set(self._log.names))
        if self._has_next:
            for name, column in following.items():
                self._need(f"next.{name}", column)

    def _need(self, key: object, column: Column, why: str = "") -> None:
        log = self._log
        name = next((name for name in column.names if name in log.names), None)
        if name is None:
            shown = ", ".join(log.names[:MOST_NAMES_SHOWN]) or "none"
            more = " and more" if log.names[MOST_NAMES_SHOWN:] else ""
            raise UsageError(
                f"{self.source} has no entry {column.names[0]!r}, which this run needs."
                f"{why}{log.explain_absence(column.names[0])} It has {shown}{more}."
            )
        self._columns[key] = name, column

    def _convert(self, piece: Piece) -> Data:
        read = {}
        for key, (name, column) in self._columns.items():
            read[key] = column.read(piece, name, self.source)
            self._hashes[name].update(read[key].numpy().data)
        actions = {key: read.pop(("action", key)) for key in self._action_keys}
        frames: Data = {"sample": self._actions.samples(actions), **read}
        steps = len(frames["sample"])
        self._steps += steps
        self._clipped += self._actions.count_clipped(actions)
        if masks := self._observations.inputs.mask:
            for name in masks:  # Cloning can do without them.
                zero = self._observations.raw[name]
                frames.setdefault(f"now.{name}", zero.new_ones(steps, *zero.shape))
            allowed = self._observations.allowed({name: frames[f"now.{name}"] for name in masks})
            if rows := self._actions.ruled_out(actions, allowed).nonzero()[:1, 0].tolist():
                raise UsageError(
                    f"{self.source}: the action at {piece.place} {piece.first + rows[0]} is one "
                    "that its mask rules out. Log the mask from before each step, or set "
                    "model.action_mask=null."
                )
        never = torch.zeros(steps, 1, dtype=torch.bool)
        terminated = frames.pop(TERMINALS, never)
        frames["done"] = terminated | frames.pop(TIMEOUTS, never)
        frames["done"][-1] |= piece.is_last
        return frames if self._acting_only else frames | {"terminated": terminated}

    def _link(self, frames: Data, following: Data) -> Data:
        """Make each frame lead to the next one, or else end its episode."""

        def shifted(name: str) -> torch.Tensor:
            return torch.cat([frames[name][1:], following[name][:1]])

        done = frames["done"]
        if self._has_next:
            gap = step = torch.zeros(len(done))
            for name in self._names:
                after = frames[f"next.{name}"]
                gap = gap + _distance(after, shifted(f"now.{name}"))
                step = step + _distance(after, frames[f"now.{name}"])
            jumps = (gap > JITTER * step).unsqueeze(1) & ~done
            self._jumps += int(jumps.sum())
            return frames | {"done": done | jumps}
        # No target reads what follows a true end. After a time limit it would, so that step goes.
        linked = frames | {"done": done | (shifted("done") & ~shifted("terminated"))}
        for name in self._names:
            linked[f"next.{name}"] = after = shifted(f"now.{name}")
            after[done[:, 0]] = frames[f"now.{name}"][done[:, 0]]
        is_kept = (~done | frames["terminated"])[:, 0]
        return {name: values[is_kept] for name, values in linked.items()}
