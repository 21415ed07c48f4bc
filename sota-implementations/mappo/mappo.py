"""MAPPO on a VMAS scenario: agents share one actor, and a critic sees them all. It needs `vmas`.

python mappo.py
"""

import argparse

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import RewardSum
from torchrl.envs.libs.vmas import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import MAPPOLoss
from torchrl.objectives.value import MultiAgentGAE

import torchrl_ext
from torchrl_ext import resolve_device

STEPS = 100  # Of an episode, and of each env in an iteration.
OBSERVATION, ACTION, VALUE, REWARD, RETURN = (
    ("agents", name)
    for name in ("observation", "action", "state_value", "reward", "episode_reward")
)


def make_networks(env, device):
    inputs, spec = (
        env.observation_spec[OBSERVATION].shape[-1],
        env.full_action_spec_unbatched[ACTION],
    )
    agents, actions = spec.shape
    options = {"share_params": True, "depth": 2, "num_cells": 64, "device": device}
    mean = MultiAgentMLP(inputs, actions, agents, centralized=False, **options)
    network = nn.Sequential(mean, AddStateIndependentNormalScale(actions).to(device))
    actor = ProbabilisticActor(
        TensorDictModule(network, [OBSERVATION], [("agents", "loc"), ("agents", "scale")]),
        {"loc": ("agents", "loc"), "scale": ("agents", "scale")},
        [ACTION],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low.to(device), "high": spec.space.high.to(device)},
        return_log_prob=True,
    )
    value = MultiAgentMLP(inputs, 1, agents, centralized=True, **options)
    return actor, TensorDictModule(value, [OBSERVATION], [VALUE])


def run(options):
    collect, fuse = torchrl_ext.SyncDataCollector, torchrl_ext.fuse
    if options.stock:
        collect, fuse = Collector, lambda function: function

    torch.manual_seed(options.seed)
    device, frames = resolve_device(options.device).torch, options.num_envs * STEPS
    env = VmasEnv(
        options.scenario,
        num_envs=options.num_envs,
        max_steps=STEPS,
        device=resolve_device(options.env_device).torch,
        seed=options.seed,
        n_agents=options.agents,
    ).append_transform(RewardSum([REWARD], [RETURN]))
    actor, critic = make_networks(env, device)
    loss = MAPPOLoss(actor, critic, entropy_coeff=1e-4, functional=False).to(device)
    loss.set_keys(reward=REWARD, action=ACTION, value=VALUE)
    gae = MultiAgentGAE(gamma=0.99, lmbda=0.9, value_network=critic, device=device)
    gae.set_keys(reward=REWARD, value=VALUE)
    gae, optimizer = fuse(gae), torch.optim.Adam(loss.parameters(), 1e-3)

    @fuse
    def update(minibatch):
        terms = loss(minibatch)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()

    collector = collect(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * options.iterations,
        policy_device=device,
        storing_device=device,
        auto_register_policy_transforms=False,
    )
    for iteration, batch in enumerate(collector, 1):
        with torch.no_grad():
            batch = gae(batch).reshape(-1)
        for _ in range(options.epochs):
            for minibatch in batch[torch.randperm(frames, device=device)].split(400):
                update(minibatch)
        returns = batch["next", RETURN].cpu()[batch["next", "done"].squeeze(-1).cpu()]
        print(f"iteration {iteration}: episode return {returns.mean():.2f}")
    collector.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scenario", default="navigation")
    parser.add_argument("--agents", type=int, default=3)
    parser.add_argument("--device", default="auto", help="of the networks")
    parser.add_argument("--env-device", default="cpu", help="a card pays with thousands of envs")
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-envs", type=int, default=60)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--stock", action="store_true", help="TorchRL's collector, and no fuse")
    run(parser.parse_args())
