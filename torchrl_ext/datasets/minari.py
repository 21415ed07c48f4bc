"""Minari's local datasets, through Minari. It reads one whole episode at a time."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from torchrl_ext.datasets.log import (
    ACTIONS,
    MASKS,
    NEXT,
    OBSERVATIONS,
    REWARDS,
    TERMINALS,
    TIMEOUTS,
    Arrays,
    Log,
    Piece,
    Writer,
)
from torchrl_ext.envs.conversion import assemble
from torchrl_ext.envs.spaces import leaves_of
from torchrl_ext.errors import UsageError, require

PREFIX = "minari:"


class MinariLog(Log):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        dataset_id, folder = _locate(source)
        import minari

        if not (folder / "data").is_dir():
            raise UsageError(
                f"There is no dataset {dataset_id} at {folder}. Nothing is downloaded unasked: "
                f"run `minari download {dataset_id}`, or set MINARI_DATASETS_PATH."
            )
        with self._reading():
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(
                folder / "data"
            )
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise UsageError(
                    f"{source} does not state its spaces, so Minari would import the env that it "
                    "names. If you trust it, write it anew with a current Minari."
                )
            self._dataset = minari.load_dataset(dataset_id, download=False)
            if not self._dataset.total_steps:
                raise UsageError(f"{source} has no steps.")
            self.names = list(_flat_arrays(self._dataset[0]))

    def pieces(self, names: Collection[str]) -> Iterator[Piece]:
        with self._reading():
            for episode in self._dataset.iterate_episodes():
                arrays, steps = _flat_arrays(episode), len(episode.rewards)
                for name in names:
                    count = len(arrays.get(name, ()))
                    if count != steps:
                        raise UsageError(
                            f"{self.source}: {name!r} covers {count:,} of the {steps:,} steps of "
                            f"episode {episode.id}."
                        )
                if steps:
                    wanted = {name: arrays[name] for name in names}
                    yield Piece(wanted, f"episode {episode.id}, step", 0, True)

    def explain_absence(self, name: str) -> str:
        return f" In a Minari dataset, that is the info {MASKS!r}." if MASKS in name else ""

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, MemoryError):
            raise
        except Exception as error:  # Minari also checks by `assert`.
            raise UsageError(f"Minari cannot read {self.source}: {error!r}") from None


class MinariWriter(Writer):
    def __init__(self, target: str, *about: Any) -> None:
        super().__init__(target, *about)
        self._id, self._folder = _locate(target)
        self._dataset: Any = None
        self._is_unfinished = False
        if self._folder.exists():
            raise UsageError(
                f"{target} exists already. Run `minari delete {self._id}`, or choose another id."
            )

    def add(self, episode: Arrays) -> None:
        import minari
        from minari.data_collector import EpisodeBuffer

        def with_final(name: str) -> np.ndarray:
            return np.concatenate([episode[name], episode[NEXT + name][-1:]])

        buffer = EpisodeBuffer(
            observations=_nested(self.spaces[0], OBSERVATIONS, with_final),
            actions=_nested(self.spaces[1], ACTIONS, episode.__getitem__),
            rewards=episode[REWARDS].tolist(),
            terminations=episode[TERMINALS].tolist(),
            truncations=episode[TIMEOUTS].tolist(),
            infos={MASKS: with_final(MASKS)} if MASKS in episode else {},
        )
        if self._dataset is not None:
            self._dataset.update_dataset_from_buffer([buffer])
            return
        self._is_unfinished = not self._folder.exists()
        with warnings.catch_warnings(action="ignore"):  # It asks for an author, and so on.
            self._dataset = minari.create_dataset_from_buffers(
                self._id,
                [buffer],
                observation_space=self.spaces[0],
                action_space=self.spaces[1],
                description=self.description,
                jpeg_encoding=False,
            )

    def finish(self) -> None:
        self._is_unfinished = False

    def close(self) -> None:
        if self._is_unfinished:
            shutil.rmtree(self._folder, ignore_errors=True)


def _nested(space: Space, group: str, read: Callable[[str], np.ndarray]) -> Any:
    """The entries of a group, in the dicts, tuples and dtypes of their space."""
    leaves = dict(leaves_of(space, ()))
    return assemble(
        space, lambda path: read(".".join(map(str, (group, *path)))).astype(leaves[path].dtype)
    )


def _locate(source: str) -> tuple[str, Any]:
    """The dataset's id and its folder."""
    require("minari", "minari", source)
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    dataset_id = source[len(PREFIX) :]
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r} is no id of a Minari dataset, such as pendulum/expert-v0."
        ) from None
    return dataset_id, get_dataset_path(dataset_id)


def _flat_arrays(episode: Any) -> Arrays:
    seen = dict(_leaves(episode.observations, OBSERVATIONS))
    if MASKS in (episode.infos or {}):
        seen[MASKS] = np.asarray(episode.infos[MASKS])
    return {
        **{name: values[:-1] for name, values in seen.items()},
        **{NEXT + name: values[1:] for name, values in seen.items()},
        **dict(_leaves(episode.actions, ACTIONS)),
        REWARDS: episode.rewards,
        TERMINALS: episode.terminations,
        TIMEOUTS: episode.truncations,
    }


def _leaves(values: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(values, Mapping | tuple):
        for key, part in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from _leaves(part, f"{name}.{key}")
    else:
        yield name, np.asarray(values)
