"""PettingZoo envs that follow a script, so that what they give can be worked out on paper.

An agent observes [the step's number, its own number].
"""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

# For each step: the rewards, and who is "terminated", "truncated", "dropped" or "joins".
RELAY = [
    ({"a_0": 1, "a_1": 2}, {}),
    ({"a_0": 3, "a_1": 4}, {"a_0": "terminated", "b_0": "joins"}),
    ({"a_1": 5, "b_0": 6}, {}),
    ({"a_1": 7, "b_0": 8}, {"a_1": "truncated", "b_0": "terminated"}),
]
# For each move: who makes it, the rewards, and who ends.
TURNS = [
    ("a_0", {"a_1": 1}, {}),
    ("a_1", {"a_0": 2, "a_1": 4}, {}),
    ("a_1", {"a_0": 8}, {}),
    ("a_0", {"a_0": 16, "a_1": 32}, {"a_0": "terminated", "a_1": "truncated"}),
]


class Scripted:
    """With `masks`, step t allows only the action t % 3, by the "observation" or by the "info"."""

    metadata: ClassVar = {"render_fps": 4}
    bonus = 0

    def __init__(self, agents, script, masks, continuous, render_mode):
        self.possible_agents, self.script, self.masks = list(agents), script, masks
        self.acted = spaces.Box(-2, 3, (2,)) if continuous else spaces.Discrete(3, start=5)
        self.render_mode = render_mode

    def observation_space(self, agent):
        box = spaces.Box(0, 99, (2,))
        if self.masks == "observation":
            return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return box

    def action_space(self, agent):
        return self.acted

    def observe(self, agent):
        seen = np.array([self.t, self.possible_agents.index(agent)], np.float32)
        if self.masks == "observation":
            return {"observation": seen, "action_mask": self.mask()}
        return seen

    def mask(self):
        return (np.arange(3) == self.t % 3).astype(np.int8)

    def info(self, agent):
        own = {"number": self.possible_agents.index(agent)}
        return own | {"action_mask": self.mask()} if self.masks == "info" else own

    def check(self, action):
        assert self.acted.contains(action), action
        assert not self.masks or action == 5 + self.t % 3

    def render(self):
        return np.full((8, 8, 3), 50 * self.t, np.uint8) if self.render_mode else None


class Relay(Scripted, ParallelEnv):
    def __init__(self, script=RELAY, masks=None, continuous=False, render_mode=None):
        super().__init__(("a_0", "a_1", "b_0"), script, masks, continuous, render_mode)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a_0", "a_1"]
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        for action in actions.values():
            self.check(action)
        rewards, events = self.script[self.t]
        self.t += 1
        joined = [agent for agent, event in events.items() if event == "joins"]
        shown = [agent for agent in self.agents if events.get(agent) != "dropped"] + joined
        self.agents = [agent for agent in self.agents if agent not in events] + joined
        return (
            {agent: self.observe(agent) for agent in shown},
            {agent: reward + self.bonus for agent, reward in rewards.items()},
            {agent: events.get(agent) == "terminated" for agent in shown},
            {agent: events.get(agent) == "truncated" for agent in shown},
            {agent: self.info(agent) for agent in shown},
        )

    def state(self):
        return np.array([100.0 + self.t])


class Turns(Scripted, AECEnv):
    def __init__(self, script=TURNS, masks=None, continuous=False, render_mode=None):
        agents = sorted({mover for mover, *_ in script})
        super().__init__(agents, script, masks, continuous, render_mode)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, self.possible_agents[:], self.script[0][0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.infos = {agent: self.info(agent) for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.check(action)
        _, rewards, ends = self.script[self.t]
        self.t, self._cumulative_rewards[mover] = self.t + 1, 0
        self.rewards = {agent: rewards.get(agent, 0) for agent in self.agents}
        self.infos = {agent: self.info(agent) for agent in self.agents}
        for agent, end in ends.items():
            (self.terminations if end == "terminated" else self.truncations)[agent] = True
        self._accumulate_rewards()
        if self.t < len(self.script):
            self.agent_selection = self.script[self.t][0]
        self._deads_step_first()


class Nim(AECEnv):
    """Take one or two of four stones. Who takes the last wins: the first player, by taking one."""

    metadata: ClassVar = {}
    possible_agents = ("white", "black")

    def observation_space(self, agent):
        return spaces.Dict(stones=spaces.Discrete(5), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([1, self.stones > 1])}

    def reset(self, seed=None, options=None):
        self.stones, self.agents, self.agent_selection = 4, list(self.possible_agents), "white"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones -= 1 + int(action)
        assert self.stones >= 0
        self.agent_selection = "black" if mover == "white" else "white"
        if not self.stones:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


class Signs(ParallelEnv):
    """Two agents see the same. One is paid for a low action, and the other for a high one."""

    metadata: ClassVar = {}
    possible_agents = ("twin_0", "twin_1")

    def __init__(self, continuous=False):
        self.acted = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self.acted

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {}

    def step(self, actions):
        rewards = {"twin_0": 1 - float(actions["twin_0"]), "twin_1": float(actions["twin_1"])}
        seen, self.agents = self.reset()[0], []
        return seen, rewards, dict.fromkeys(seen, True), dict.fromkeys(seen, False), {}


class Unlike(BaseScenario):
    """Agent i earns i + 1 at each step. The third can push harder than the others."""

    bonus = 0

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for i, reach in enumerate((1, 1, 2)):
            world.add_agent(Agent(f"robot_{i}", collide=False, u_range=reach))
        return world

    def reset_world_at(self, env_index=None):
        pass

    def observation(self, agent):
        return {"pos": agent.state.pos, "vel": agent.state.vel}

    def reward(self, agent):
        return agent.state.pos[:, 0] * 0 + 1 + self.bonus + self.world.agents.index(agent)

    def info(self, agent):
        return {"twice": 2 * self.reward(agent)}
