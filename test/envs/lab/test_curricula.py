"""Curricula across a checkpoint, on the real mjlab and on a stand-in for Isaac Lab's managers."""

from types import SimpleNamespace

import gymnasium
import pytest
import torch
from support.runs import ON_POLICY, TINY

from torchrl_ext import train, wrap_env
from torchrl_ext.envs.state import load_state, save_state


class Scheduler:
    """As Isaac Lab's, it moves the level of each env that resets."""

    def __init__(self, count, most):
        self.levels, self.mean, self.most = torch.zeros(count), 0.0, most

    def __call__(self):
        self.levels = (self.levels + torch.arange(len(self.levels)) + 1).clamp(max=self.most)
        self.mean = self.levels.mean().item()


class Staged:
    """Its episodes last a step. It observes its level, and pays its step counter."""

    device, scene, cfg = "cpu", None, SimpleNamespace(compute_final_obs=True)
    single_action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device="cpu", most=1000):
        self.unwrapped, self.num_envs, self.common_step_counter = self, num_envs, 0
        self.term = Scheduler(num_envs, most)
        self.curriculum_manager = SimpleNamespace(
            active_terms=["level"], _term_cfgs=[SimpleNamespace(func=self.term)], compute=self.term
        )

    def reset(self, seed=None):
        self.curriculum_manager.compute()
        return {"policy": self.term.levels[:, None]}, {}

    def step(self, action):
        self.common_step_counter += 1
        seen, ended = self.reset()[0], torch.ones(self.num_envs, dtype=torch.bool)
        return seen, ended * float(self.common_step_counter), ended, ~ended, {"final_obs": seen}

    def close(self):
        pass


def test_a_resumed_run_goes_on_at_its_stage(tmp_path):
    def batches(folder, *totals):
        seen = []
        settings = {**TINY, **ON_POLICY, "env.name": Staged, "run_dir": tmp_path / folder}
        for total in totals:
            keep = [lambda iteration: seen.append(iteration.batch.clone())]
            train("ppo", {**settings, "total_frames": total}, callbacks=keep)
        return torch.cat(seen, 1).select("observation", ("next", "reward"))

    assert (batches("resumed", 16, 48) == batches("unbroken", 48)).all()


@pytest.mark.parametrize(("count", "rows"), [(2, [0, 2]), (8, [0, 0, 1, 1, 2, 2, 3, 3])])
def test_evaluation_keeps_the_levels_in_any_size_and_its_own_settings(count, rows):
    trained, other = wrap_env(Staged(4)), wrap_env(Staged(count, most=500))
    trained.rollout(5, break_when_any_done=False)
    load_state(other, save_state(trained), frozen=True)
    assert other.env.common_step_counter == trained.env.common_step_counter
    assert other.env.term.most == 500 and other.env.term.mean == trained.env.term.mean
    for _ in range(2):
        other.set_seed(0)
        first = other.rollout(1)["observation"].flatten()
        assert torch.equal(first, trained.env.term.levels[rows])


@pytest.mark.extra("mjlab")
@pytest.mark.parametrize("count", [4, 2])
def test_mjlab_keeps_its_stage_its_terrain_levels_and_what_a_term_has_changed(count):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.envs.mdp.curriculums import reward_curriculum
    from mjlab.managers import CurriculumTermCfg
    from mjlab.tasks.registry import load_env_cfg
    from mjlab.terrains import BoxFlatTerrainCfg, TerrainEntityCfg, TerrainGeneratorCfg

    def climb(env, ids):
        up = torch.ones(len(ids), dtype=torch.bool)
        env.scene.terrain.update_env_origins(ids, up, ~up)
        env.event_manager.get_term_cfg(event).params["position_range"] = (0.0, float(len(ids)))

    def make(count):
        config = load_env_cfg(task)
        config.scene.num_envs = count
        grid = TerrainGeneratorCfg(
            size=(1, 1), num_rows=20, curriculum=True, sub_terrains={"flat": BoxFlatTerrainCfg()}
        )
        config.scene.terrain = TerrainEntityCfg(
            terrain_type="generator", terrain_generator=grid, max_init_terrain_level=0
        )
        stages = {"reward_name": reward, "stages": [{"step": 3, "weight": 7.0}]}
        config.curriculum = {
            "weight": CurriculumTermCfg(func=reward_curriculum, params=stages),
            "climb": CurriculumTermCfg(func=climb),
        }
        return wrap_env(ManagerBasedRlEnv(config, "cpu"))

    task = "Mjlab-Cartpole-Balance"
    reward, event = next(iter(load_env_cfg(task).rewards)), next(iter(load_env_cfg(task).events))
    trained, other = make(4), make(count)
    trained.rollout(4)
    trained.env.scene.terrain.terrain_levels[:] = torch.tensor([3, 5, 7, 9])
    load_state(other, save_state(trained))
    other.reset()
    terrain = other.env.scene.terrain
    assert terrain.terrain_levels.tolist() == [3, 5, 7, 9][:: 4 // count]
    assert torch.equal(terrain.env_origins, terrain.terrain_origins[terrain.terrain_levels, 0])
    assert other.env.common_step_counter == trained.env.common_step_counter
    assert other.env.reward_manager.get_term_cfg(reward).weight == 7
    assert other.env.event_manager.get_term_cfg(event).params["position_range"] == (0, 4)
    other.rand_step()
    other.reset()
    assert terrain.terrain_levels[0] == 4
