"""Random combinations of features, each taken through a random chain of uses.

At every link the same raw observations give the same actions, and a key that is given takes
effect. The actions to match are those that the env itself got in a run's last evaluation.
`--search MINUTES` goes on with further seeds.
"""

import itertools
import os
import random
import shutil
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from support import world
from support.launch import words
from support.runs import rows, settings_for
from torch.utils._pytree import tree_map

from torchrl_ext import load_policy, train
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.custom.trainer import Custom
from torchrl_ext.cli import main

NORMALIZE, REWARD = (f"gymnasium.wrappers:Normalize{each}" for each in ("Observation", "Reward"))
CLIP, STACK = "mine.py:clipped", "mine.py:stacked"
WRAPPERS = [[], [REWARD], [NORMALIZE], [NORMALIZE, CLIP, REWARD], [STACK], [NORMALIZE, STACK]]
ACTS = {
    "ppo": list(world.ACTIONS),
    "sac": ["unit", "wide"],
    "td3": ["unit", "wide"],
    "dqn": ["choice", "choices"],
}
EXPECTED = "is given, and the env still gets|without its callback <lambda>"  # Warnings.
LINKS = ["resume", "move", "fine_tune", "distil", "evaluate", "export", "load", "copy_out"]


class Curriculum:
    def __init__(self):
        self.level = 0

    def advance(self, iteration):
        self.level += 1
        iteration.set_env("wind", float(self.level))

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


@contextmanager
def nothing_learnt():
    with ExitStack() as stack:
        for name in ACTS:
            learnt = mock.patch.object(ALGORITHMS.get(name, Custom), "learn_from", return_value={})
            stack.enter_context(learnt)
        stack.enter_context(mock.patch.object(RunningMeanStd, "update"))
        stack.enter_context(mock.patch.object(world, "STILL", True))
        yield


class Chain:
    """A project with its newest run, and what is expected of that."""

    def __init__(self, seed, home):
        self.random, self.home, self.numbers = random.Random(seed), home, itertools.count()
        self.project, self.story = home / "project", []
        self.project.mkdir(parents=True)
        (self.project / "mine.py").write_text("from support.world import *\n")
        os.chdir(self.project)
        self.algo, keys = self.draw()
        self.name, self.frames, self.num_envs = self.new_name(), 32, 2
        self.has_curriculum = self.chance(0.5)
        self.wind = 2.0 if self.has_curriculum else keys["env.kwargs.wind"]
        self.story.append((self.algo, keys, self.has_curriculum))
        self.train(keys | {"eval.every_frames": self.random.choice([0, 32])})
        self.actions = self.last_episode()

    def draw(self):
        pick, chance = self.random.choice, self.chance
        algo = pick(list(ACTS))
        acts = pick(ACTS[algo])
        has_four_options = acts in ("choice", "choices", "both")
        self.sees = pick(
            ["flat", "flat", "pair", "mixed", "picture", *["legal"] * has_four_options]
        )
        self.wrappers = pick(WRAPPERS if self.sees == "flat" else WRAPPERS[:2])
        kind = pick(["World", "Stormy", *["Masked"] * (has_four_options and self.sees != "legal")])
        self.env = getattr(world, kind)(self.sees, acts)
        keys = {"env.name": f"py:mine.py:{kind}", "env.kwargs.wind": pick([0.0, 0.5])}
        keys |= {"env.kwargs.sees": self.sees, "env.kwargs.acts": acts}
        keys |= {"env.kwargs.wrappers": self.wrappers, "model.init": "uniform"}
        keys |= {"model.normalize_observations": chance(0.5), "model.hidden": pick([[8], [5, 6]])}
        keys |= {"model.activation": pick(["tanh", "elu"]), "fuse": pick([False, False, "exact"])}
        if self.sees == "flat" and chance(0.3):
            self.wrappers, keys["env.name"] = [], "py:mine.py:batched"
            scaler = pick(["NormalizeObservation", "VecNorm", "VecNormV2"])
            keys |= {"env.kwargs.kind": kind, "env.kwargs.scaler": scaler}
            del keys["env.kwargs.wrappers"]
        if self.sees == "pair":
            keys["model.actor_keys"] = pick([None, ["left"], ["right", "left"]])
        if self.sees == "legal":
            keys["model.action_mask"] = "legal"
        if acts == "wide" and chance(0.5):
            keys["model.action_range"] = 2.5
        if algo == "ppo" and acts in ("unit", "wide"):
            keys |= {"model.action_scale": pick([1, 0.5]), "model.scale_actions": chance(0.5)}
        if chance(0.25):
            keys["model.factory"] = "mine.py:networks"
        elif algo == "ppo" and chance(0.3):
            keys |= {"model.recurrent": pick(["gru", "lstm"]), "model.recurrent_size": 4}
        return algo, keys

    def chance(self, probability):
        return self.random.random() < probability

    def new_name(self):
        return f"runs/{next(self.numbers)}"

    def path(self):
        """The run, as seen from some working directory."""
        os.chdir(self.random.choice([self.project, self.home]))
        return os.path.relpath(self.project / self.name)

    def source(self):
        """The run, or its newest checkpoint."""
        path = self.path()
        return path if self.chance(0.5) else str(max(Path(path, "checkpoints").glob("0*.pt")))

    def train(self, keys, callbacks=()):
        settings = settings_for(self.algo, {"total_frames": self.frames, "run_dir": self.name})
        del settings["model.hidden"]
        settings |= {"run_dir": str(self.project / self.name), "eval.episodes": 3}
        settings |= {"env.num_envs": self.num_envs, "rollout_steps": 16 // self.num_envs}
        settings |= {"eval.every_frames": self.random.choice([0, 16])}
        callbacks = [*callbacks, *[Curriculum().advance] * self.has_curriculum]
        self.check_wind(train(self.algo, settings | keys, callbacks=callbacks)["eval_return"])

    def check_wind(self, returned, wind=None):
        assert returned == pytest.approx(-world.STEPS * (self.wind if wind is None else wind))

    def last_episode(self):
        return [action for _, action in sorted(dict(world.DONE).items())]

    def check(self, actions):
        np.testing.assert_allclose(actions, self.actions, atol=2e-4)

    def resume(self):
        self.frames += 16
        self.wind = self.frames / 16 if self.has_curriculum else self.wind
        folder = self.path()
        with nothing_learnt():
            if self.chance(0.5):
                self.train({})
            else:
                callbacks = [Curriculum().advance] * self.has_curriculum
                more = {"total_frames": self.frames, "eval.every_frames": 0}
                summary = train(f"{folder}/config.yaml", more, callbacks=callbacks)
                self.check_wind(summary["eval_return"])
        assert int(rows(folder)[-1]["frames"]) == self.frames
        assert main(["eval", folder]) == 0  # The run's last episodes may have been best.pt's.
        self.check(self.last_episode())

    def move(self):
        moved = self.home / f"moved {next(self.numbers)}"
        os.chdir(self.home)
        if self.chance(0.5):
            self.project.rename(moved)
            (moved / "mine.py").write_text(f"from support.world import *  # {moved.name}\n")
        else:
            shutil.copytree(self.project, moved)
            shutil.rmtree(self.project)
        self.project = moved
        self.resume()

    def begin_another(self, key):
        keys = {key: self.source(), "seed": self.random.randrange(1, 99)}
        keys["env.kwargs.backwards"] = self.chance(0.5)
        self.num_envs = self.random.choice([2, 4])
        if self.chance(0.4):
            keys["env.kwargs.wind"] = self.wind = self.random.choice([0.0, 7.0])
        self.name, self.frames, self.has_curriculum = self.new_name(), 32, False
        self.story.append(keys)
        return keys

    def fine_tune(self):
        keys = self.begin_another("init_from")
        self.algo = "ppo" if self.algo == "distill" else self.algo
        with nothing_learnt():
            self.train(keys)
        self.check(self.last_episode())

    def distil(self):
        keys, batches = self.begin_another("algo.teacher"), []
        self.algo = "distill"
        self.train(keys, [lambda iteration: batches.append(iteration.batch.clone())])
        taught, student = self.last_episode(), load_policy(self.path())._policy
        for batch in batches:
            labels = student.head.action(batch["label"][0, : world.STEPS])
            self.check(self.as_taken(student.encoded(labels)))
        self.actions = taught

    def as_taken(self, batch):
        each = (tree_map(lambda x, t=t: x[t].numpy(), batch) for t in range(world.STEPS))
        return [world.flat(self.env.action_space, action) for action in each]

    def evaluate(self):
        keys = {"eval.episodes": self.random.choice([1, 5]), "env.kwargs.backwards": True}
        if self.chance(0.5):
            keys["env.kwargs.wind"] = 3.0
        if self.sees == "pair":
            keys["env.kwargs.camera"] = self.chance(0.5)
        with mock.patch("builtins.print") as printed:
            assert main(["eval", self.source(), *words(keys)]) == 0
        said = printed.call_args.args[0].split()
        self.check_wind(float(said[2]), keys.get("env.kwargs.wind"))
        assert int(said[-2]) == keys["eval.episodes"]
        self.check(self.last_episode())

    def play(self, policy):
        """One episode in the env without its statistics."""
        env = world.stacked(self.env) if STACK in self.wrappers else self.env
        observation, _ = env.reset()
        for _ in range(world.STEPS):
            is_masked = isinstance(self.env, world.Masked)
            masks = {"action_masks": self.env.action_masks()} if is_masked else {}
            observation, *_ = env.step(policy(observation, **masks))
        self.check(self.last_episode())

    def load(self):
        self.play(load_policy(self.source()))

    def copy_out(self):
        lone = self.home / "lone.pt"
        shutil.copy(max(Path(self.path(), "checkpoints").glob("0*.pt")), lone)
        self.play(load_policy(lone))

    def export(self):
        folder = self.path()
        assert main(["export", folder]) == 0
        program = torch.export.load(Path(folder, "policy.pt2"))
        (like, *memory), module = program.example_inputs[0], program.module()

        def policy(observation, **masks):
            if isinstance(observation, dict):
                names = list(like) if isinstance(like, dict) else self.only_entry(folder)
                observation = {name: observation[name] for name in names}
                observation = observation if isinstance(like, dict) else observation[names[0]]
            batch = tree_map(lambda x: torch.as_tensor(np.stack([x, x])), (observation, masks))
            action = module(batch[0], *memory, **batch[1])
            if memory:
                action, memory[0] = action
            return tree_map(lambda x: x[0].numpy()[()], action)

        self.play(policy)

    def only_entry(self, folder):
        return list(load_policy(folder)._policy.entries)


def follow(seed, home, length):
    world.DONE.clear()
    chain = None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", f"torchrl_ext: (?!.*({EXPECTED}))")
            chain = Chain(seed, home)
            for link in chain.random.choices(LINKS, k=length):
                chain.story.append(link)
                world.DONE.clear()
                getattr(chain, link)()
    except Exception as error:
        error.add_note(f"Seed {seed}: {chain and chain.story}")
        raise


@pytest.mark.parametrize("seed", range(12))
def test_a_policy_means_the_same_at_every_link(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(seed, tmp_path, length=5)


def test_search(request, tmp_path, monkeypatch):
    minutes = request.config.getoption("--search")
    if not minutes:
        pytest.skip("needs --search MINUTES")
    monkeypatch.chdir(tmp_path)
    end, first = time.monotonic() + 60 * minutes, request.config.getoption("--search-seed")
    failures = []
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        try:
            follow(seed, tmp_path / str(seed), length=8)
        except Exception as error:
            failures.append(seed)
            print(f"\nFailure: {error!r:.600}", *error.__notes__, sep="\n", flush=True)
        os.chdir(tmp_path)
        shutil.rmtree(str(seed))
    print(f"\nTried the seeds {first} to {seed}.")
    assert not failures
