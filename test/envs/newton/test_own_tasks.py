"""A user's `NewtonEnv`: its own state, its hooks, and edits of its model."""

import pytest
import torch
from support.goals import WAYS, assert_goals_last_an_episode, with_goal

from torchrl_ext import SyncDataCollector, UsageError

pytestmark = [pytest.mark.extra("newton"), pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture
def lift():
    import newton

    from torchrl_ext.envs.newton import NewtonEnv

    class Lift(NewtonEnv):
        action_size, dt = 1, 0.01

        def build(self):
            world = newton.ModelBuilder()
            car = world.add_link(mass=2.0, inertia=torch.eye(3).flatten().tolist())
            world.add_articulation([world.add_joint_prismatic(-1, car, axis=(0, 0, 1))])
            return world

        def make_solver(self, model):
            model.set_gravity((0, 0, -10))
            return newton.solvers.SolverMuJoCo(model, disable_contacts=True)

        def act(self, action):
            self.joint_f = action

        def observe(self):
            return self.joint_qd

        def score(self, action):
            return self.joint_qd[:, 0], self.joint_q[:, 0] > 9

    return Lift


def speed_after_a_step(env):
    data = env.reset().set("action", torch.ones(2, 1))
    return env.step(data)["next", "observation"][1, 0].item()


@pytest.mark.parametrize("way", WAYS)
def test_a_goal_lasts_for_its_episode(lift, way):
    for fuse in (False, "exact"):
        collector = SyncDataCollector(with_goal(lift, way)(3), frames_per_batch=48, fuse=fuse)
        assert_goals_last_an_episode(collector.next())


def test_a_write_without_the_mask_moves_only_the_worlds_that_reset(lift):
    class Thrown(lift):
        def randomize(self, mask):
            self.joint_qd = torch.ones(2, 1)

    env = Thrown(2)
    speed = speed_after_a_step(env)
    env.reset(env.fake_tensordict().set("_reset", torch.tensor([[True], [False]])))
    assert env.joint_qd.flatten().tolist() == [1, speed] and speed == pytest.approx(0.905)


def test_hooks_find_what_init_and_score_have_set(lift):
    class Telling(lift):
        def __init__(self, num_envs, **settings):
            super().__init__(num_envs, **settings)
            self.scale = 2

        def observe(self):
            return self.scale * self.joint_qd

        def score(self, action):
            self.pair = action * torch.tensor([1, 3])
            return super().score(action)

        def info(self):
            return {"pair": self.pair}

    for keys, expected in ((["pair"], [2]), ({"pair": [2]}, [1, 3])):
        data = Telling(2, info_keys=keys).rollout(1, lambda *_: torch.ones(2, 1))
        assert data["next", "info", "pair"][0, 0].tolist() == expected
        assert not data["has_info", "pair"].any()


@pytest.mark.parametrize("in_init", [True, False])
@pytest.mark.parametrize(
    ("edit", "speed"),
    [
        (lambda env: env.model.set_gravity((0, 0, -2)), -0.015),
        (lambda env: env.model.body_mass.fill_(0.5), -0.08),
        (lambda env: env.set_on_envs("dt", 0.03), -0.285),
    ],
)
def test_an_edit_reaches_the_physics(lift, edit, speed, in_init):
    class Edited(lift):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            if in_init:
                edit(self)

    env = Edited(2)
    if not in_init:
        assert speed_after_a_step(env) == pytest.approx(-0.095)
        edit(env)
    assert speed_after_a_step(env) == pytest.approx(speed, rel=1e-5)


def test_substeps_can_change(lift):
    env = lift(2)
    env.substeps = 1
    speed = speed_after_a_step(env)
    assert env.joint_q[1].item() == pytest.approx(speed * env.dt)  # Of two, it would be 3/4.


def test_an_edit_that_cannot_take_effect_is_refused(lift):
    import warp

    env = lift(2)
    with pytest.raises(UsageError, match="solver cannot be replaced"):
        env.solver = env.make_solver(env.model)
    env.model.body_mass = warp.clone(env.model.body_mass)
    with pytest.raises(UsageError, match="body_mass was replaced"):
        speed_after_a_step(env)
    env = lift(2)
    env.model.joint_type.fill_(1)
    with pytest.raises(UsageError, match="joint_type was edited"):
        speed_after_a_step(env)
