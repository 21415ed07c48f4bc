"""A user's `MuJoCoEnv`: its own state, its hooks, edits of its model, and unusual MJCF."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support.goals import WAYS, assert_goals_last_an_episode, with_goal
from support.runs import ON_POLICY, TINY
from torchrl.data import Bounded

from torchrl_ext import SyncDataCollector, UsageError, train

pytest.importorskip("mujoco.batch", exc_type=ImportError)  # mjlab pins an older MuJoCo.
from torchrl_ext.envs.mujoco import MuJoCoEnv

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
MOTOR = '<actuator><motor joint="lift" ctrlrange="-1 1"/></actuator>'


def write_model(more=MOTOR, bodies=""):
    Path("lift.xml").write_text(
        f"""<mujoco><option timestep="0.01" gravity="0 0 -10"/><worldbody>
        <body name="car"><joint name="lift" type="slide"/><geom size="0.1" mass="2"/></body>
        {bodies}</worldbody>{more}</mujoco>"""
    )


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()


class Lift(MuJoCoEnv):
    def __init__(self, num_envs, device="cpu", **settings):
        super().__init__(num_envs, device, xml_file="lift.xml", **settings)

    def observe(self):
        return self.data.qvel

    def score(self, action):
        return self.data.qvel[:, 0], self.data.time < 0


def collect(env, fuse, steps=16):
    collector = SyncDataCollector(env, frames_per_batch=len(env.steps) * steps, fuse=fuse)
    collector.set_seed(0)
    return collector, collector.next().clone()


def speed_after_a_step(env, push=0.0):
    data = env.reset().set("action", torch.full(env.action_spec.shape, push))
    return env.step(data)["next", "observation"][0, 0].item()


@pytest.mark.filterwarnings("ignore:.*slower path")
@pytest.mark.parametrize("way", WAYS)
def test_a_goal_lasts_for_its_episode(way):
    task = with_goal(Lift, way)
    (_, plain), (collector, fused) = (collect(task(3), fuse) for fuse in (False, "exact"))
    assert_goals_last_an_episode(plain)
    assert (plain == fused).all()
    assert collector.plan.path == ("split" if "NumPy" in way else "fused"), collector.plan.reason


@pytest.mark.parametrize("way", ["in place", "None at first", "dict", "helper"])
def test_goals_resume_bit_for_bit(way):
    settings = {**TINY, **ON_POLICY, "env.name": with_goal(Lift, way), "fuse": True}
    settings |= {"algo.lr_schedule": "constant", "total_frames": 64}
    train("ppo", {**settings, "run_dir": "a", "total_frames": 16})
    resumed, unbroken = (train("ppo", {**settings, "run_dir": name}) for name in "ab")
    assert resumed["collector_path"] == "fused"
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.parametrize("fuse", [False, True])
def test_constants_views_and_histories_come_through_the_resets_of_others(fuse):
    class Keeping(with_goal(Lift, "in place")):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.ones, self.ids = torch.ones(2).expand(num_envs, 2), np.arange(num_envs)
            self.net = torch.nn.Linear(1, num_envs)
            self.height, self.looks = self.data.qpos, torch.zeros(num_envs)

        def randomize(self):
            super().randomize()
            self.speed, self.looks = self.data.qvel[:, :1], 0.0

        def observe(self):
            self.looks = self.looks + self.ones[:, 0]
            drift = torch.cat([self.speed - self.data.qvel, self.height - self.data.qpos], 1)
            return {"looks": (self.looks - self.age)[:, None], "drift": drift}

    env = Keeping(3)
    env.log = []
    collector = SyncDataCollector(env, frames_per_batch=48, fuse=fuse)
    for level in range(3):
        env.unused = env.unused + 1
        env.log.append(batch := collector.next())
        assert (batch["next", "looks"] == 1).all() and not batch["next", "drift"].any()
        assert env.unused.tolist() == [level + 1, level + 2, level + 3]
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason


@pytest.mark.parametrize("draw", [lambda: torch.rand(5), lambda: torch.rand(()).item()])
def test_a_goal_that_all_envs_share_is_named(draw):
    class Shared(Lift):
        def randomize(self):
            self.aims = {"goal": draw()}

    with pytest.warns(UserWarning, match=r"aims\.goal, which has no row for each env"):
        Shared(3)


def test_dropping_the_rows_of_other_envs_is_refused():
    class Forgetful(with_goal(Lift, "in place")):
        def randomize(self):
            super().randomize()
            self.previous = None

        def act(self, action):
            self.previous = action

    with pytest.raises(UsageError, match="removes previous"):
        collect(Forgetful(3), fuse=False)


@pytest.mark.parametrize("fuse", [False, "exact"])
def test_observe_may_fill_a_history_that_randomize_has_emptied(fuse):
    class Stacking(with_goal(Lift, "in place")):
        def randomize(self):
            super().randomize()
            self.history = deque(maxlen=2)

        def observe(self):
            self.history.append(self.age.clone())
            if len(self.history) == 1:
                self.history.append(self.age.clone())
            return torch.stack(list(self.history), 1)

    collector, batch = collect(Stacking(3), fuse)
    assert batch["observation"][2, :6].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3], [0, 0], [0, 1]]
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason


def test_a_task_that_clears_steps_leaves_the_time_limit_of_other_envs():
    class Clearing(with_goal(Lift, "in place")):
        def randomize(self):
            super().randomize()
            self.steps.zero_()

    _, batch = collect(Clearing(3, max_episode_steps=4), False, steps=8)
    assert batch["next", "truncated"][2, :, 0].nonzero().flatten().tolist() == [3, 7]


def test_hooks_run_in_their_order():
    calls = []

    class Telling(Lift):
        def __init__(self, num_envs):
            super().__init__(num_envs, info_keys=["one"])
            calls.append("init")

        def randomize(self):
            calls.append("randomize")

        def observe(self):
            calls.append("observe")
            return super().observe()

        def score(self, action):
            calls.append("score")
            return super().score(action)

        def info(self):
            calls.append("info")
            return {"one": 1}

    speed_after_a_step(Telling(2))
    assert calls == ["init", *["randomize", "observe"] * 3, "score", "observe", "info"]


@pytest.mark.parametrize("fuse", [False, "exact"])
@pytest.mark.parametrize(
    ("keys", "expected"), [(["pair"], [2]), ({"pair": None}, [2]), ({"pair": [2]}, [1, 3])]
)
def test_an_array_in_info_gives_its_mean_unless_it_has_a_shape(keys, expected, fuse):
    class Telling(Lift):
        def info(self):
            return {"pair": torch.tensor([1.0, 3.0]).expand(2, 2)}

    collector, batch = collect(Telling(2, info_keys=keys), fuse, steps=2)
    assert batch["next", "info", "pair"].tolist() == [[expected] * 2] * 2
    assert batch["next", "has_info", "pair"].all() and not batch["has_info", "pair"][:, 0].any()
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason


def moon(env):
    env.model.opt.gravity[2] = -2


def finer(env):
    env.model.opt.timestep = 0.005


def lighter(env):
    env.model.body("car").mass = 0.5


def longer(env):
    env.frame_skip = 3


def edited_in_init(edit, **settings):
    class Edited(Lift):
        def __init__(self, num_envs):
            super().__init__(num_envs, **settings)
            edit(self)

    return Edited(2)


@pytest.mark.parametrize("fields", [[], ["body_mass", "opt.gravity"]])
@pytest.mark.parametrize(
    ("edit", "dt", "acceleration"),
    [(moon, 0.01, -1.5), (finer, 0.005, -9.5), (lighter, 0.01, -8), (longer, 0.03, -9.5)],
)
def test_an_edit_in_init_reaches_the_physics(edit, dt, acceleration, fields):
    env = edited_in_init(edit, model_fields=fields)
    assert env.dt == pytest.approx(dt) and env.metadata["render_fps"] == round(1 / dt)
    assert speed_after_a_step(env, push=1.0) == pytest.approx(dt * acceleration)


def test_a_model_field_that_init_sets_in_data_is_refused():
    with pytest.raises(UsageError, match=r"data\.opt_gravity was set in __init__"):
        edited_in_init(lambda env: env.data.opt_gravity.zero_(), model_fields=["opt.gravity"])


def test_the_start_and_the_action_range_follow_an_edit_in_init():
    def edit(env):
        env.model.qpos0[0], env.model.actuator_ctrlrange[0] = 0.5, (-3, 4)

    env = edited_in_init(edit)
    env.reset()
    assert (env.data.qpos == 0.5).all() and (env.action_spec.high == 4).all()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("edit", "name"), [(moon, "opt.gravity"), (finer, "opt.timestep"), (lighter, "body_mass")]
)
def test_a_later_edit_is_refused(edit, name, fuse):
    collector, _ = collect(env := Lift(2), fuse)
    edit(env)
    with pytest.raises(UsageError, match=f"model.{name} was edited.*model_fields"):
        collector.next()


def test_a_later_edit_of_a_large_array_is_refused():
    write_model(
        f'{MOTOR}<asset><hfield name="hills" nrow="200" ncol="200" size="1 1 1 1"/></asset>'
    )
    collector, _ = collect(env := Lift(2), fuse=False, steps=70)
    env.model.hfield_data[-1] = 1
    with pytest.raises(UsageError, match="hfield_data was edited"):
        collector.next()


@pytest.mark.parametrize(
    ("name", "value"),
    [("dt", 0.5), ("xml_file", "b.xml"), ("model_fields", ["body_mass"]), ("frame_skip", 0)],
)
def test_a_setting_that_cannot_take_effect_is_refused(name, value):
    with pytest.raises(UsageError, match=name):
        edited_in_init(lambda env: setattr(env, name, value))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_curriculum_sets_gravity_and_frame_skip(fuse):
    class Varied(Lift):
        model_fields, gravity, max_episode_steps = ("opt.gravity",), 10.0, 1

        def randomize(self):
            self.data.opt_gravity[:, 2] = -self.gravity

        def act(self, action):
            pass

        def score(self, action):
            return self.data.qvel[:, 0] / self.dt, self.data.time < 0

    seen = []

    def curriculum(iteration):
        last = iteration.batch["next"][0, -1]
        seen.extend([last["observation"].item(), last["reward"].item()])
        iteration.set_env("gravity", 4.0)
        iteration.set_env("frame_skip", 1 + len(seen) // 2)

    settings = {**TINY, **ON_POLICY, "env.name": Varied, "fuse": fuse, "run_dir": "run"}
    summary = train("ppo", settings, callbacks=[curriculum])
    assert seen == pytest.approx([-0.1, -10, -0.08, -4, -0.12, -4])
    assert summary["eval_return"] == pytest.approx(-4)
    assert summary["collector_path"] == ("fused" if fuse else "stock")


@pytest.mark.parametrize("flag", ["sleep", "ipc"])
def test_a_flag_with_hidden_state_is_refused(flag):
    write_model(f'{MOTOR}<option><flag {flag}="enable"/></option>')
    with pytest.raises(UsageError, match=f"(?i){flag}"):
        Lift(2)


def test_the_centre_of_mass_of_a_simple_body_can_vary():
    write_model(bodies='<body pos="1 0 0"><joint axis="0 1 0"/><geom size="0.1"/></body>')

    class Loaded(Lift):
        def randomize(self):
            self.data.body_ipos[:, 2, 0] = torch.tensor([0.1, -0.1])

    env = Loaded(2, model_fields=["body_ipos"])
    speed_after_a_step(env)
    assert env.data.qvel[:, 1].tolist() == pytest.approx([1 / 1.4, -1 / 1.4])
    with pytest.raises(UsageError, match="simple='false'"):
        edited_in_init(lambda env: env.model.body_ipos[2].fill(0.1))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_mocap_body_and_a_keyframe_need_no_actuator(fuse):
    write_model('<keyframe><key name="up" qpos="3"/></keyframe>', '<body mocap="true"/>')

    class Moved(Lift):
        data_fields, max_episode_steps = ("xpos",), 4

        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.action_spec = Bounded(-1, 1, (num_envs, 3))
            self.up = self.model.key("up").qpos.copy()

        def randomize(self):
            self.data.qpos = self.up

        def act(self, action):
            self.data.mocap_pos[:, 0], self.data.mocap_quat = action, [0, 1, 0, 0]

        def observe(self):
            return {"height": self.data.qpos, "hand": self.data.xpos[:, 2]}

    collector, batch = collect(Moved(2), fuse)
    assert (batch["height"][:, ::4] == 3).all()
    assert torch.equal(batch["next", "hand"], batch["action"])
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason
    with pytest.raises(UsageError, match="no actuator.*action_spec"):
        Lift(2)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_write_that_begins_late_and_goes_through_a_view_is_per_env_too(fuse):
    class Late(with_goal(Lift, "in place")):
        level = 0

        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.columns = self.kept.T

        def randomize(self):
            self.age.zero_()
            if self.level:
                self.columns.copy_(self.uniform(self.columns))

    collector, first = collect(env := Late(3), fuse, steps=12)
    env.level = 1
    assert not first["observation"].any()
    assert_goals_last_an_episode(collector.next())
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason


def test_a_plugin_runs_and_a_missing_one_is_named():
    plugin = """<extension><plugin plugin="{0}"><instance name="a"><config key="kp" value="50"/>
        </instance></plugin></extension>
        <actuator><plugin joint="lift" plugin="{0}" instance="a" ctrlrange="-1 1"/></actuator>"""
    write_model(plugin.format("mujoco.pid"))
    assert speed_after_a_step(Lift(2), push=1.0) == pytest.approx(0.01 * (50 / 2 - 10))
    write_model(plugin.format("absent"))
    with pytest.raises(UsageError, match="plugin absent not found"):
        Lift(2)
