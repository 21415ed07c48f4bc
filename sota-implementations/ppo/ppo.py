"""Data-parallel PPO from TorchRL's modules and loss, for discrete and continuous actions.

python ppo.py
torchrun --nproc_per_node 2 ppo.py --env torch:Pendulum --iterations 150 --gamma 0.95
"""

import argparse
from pathlib import Path

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import torchrl_ext
from torchrl_ext import make_env
from torchrl_ext.distributed import join_ranks


def make_networks(env, device):
    inputs, spec = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched
    if isinstance(spec, Categorical):
        network, keys = MLP(inputs, spec.n, num_cells=[64, 64]), ["logits"]
        distribution, bounds = torch.distributions.Categorical, {}
    else:
        (actions,), keys = spec.shape, ["loc", "scale"]
        mean = MLP(inputs, actions, num_cells=[64, 64])
        network = nn.Sequential(mean, AddStateIndependentNormalScale(actions))
        distribution, bounds = TanhNormal, {"low": spec.space.low, "high": spec.space.high}
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], keys),
        keys,
        distribution_class=distribution,
        distribution_kwargs=bounds,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]), ["observation"])
    return actor.to(device), critic.to(device)


def average_gradients(parameters, ranks):
    gradients = [parameter.grad for parameter in parameters]
    flat = ranks.average_(nn.utils.parameters_to_vector(gradients))
    nn.utils.vector_to_parameters(flat, gradients)


@torch.no_grad()
def evaluate(rollout, env, actor):
    """The mean return of each env's first episode."""
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = rollout(env, 1000, actor, break_when_any_done=False)["next"]
    done = steps["done"].long()
    return (steps["reward"] * (done.cumsum(1) == done)).sum(1).mean().item()


def run(options, ranks):
    collect, fuse, rollout = torchrl_ext.SyncDataCollector, torchrl_ext.fuse, torchrl_ext.rollout
    if options.stock:
        collect, fuse, rollout = Collector, lambda function: function, EnvBase.rollout

    device, frames = ranks.device.torch, options.num_envs * options.steps
    seed = options.seed * ranks.world_size + ranks.rank  # Other data on each rank.
    env = make_env(options.env, options.num_envs, device).append_transform(RewardSum())
    test_env = make_env(options.env, 4, device, seed=seed + 10_000)
    torch.manual_seed(seed)
    actor, critic = make_networks(env, device)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, functional=False).to(device)
    optimizer = torch.optim.Adam(parameters := list(loss.parameters()), options.lr, eps=1e-5)
    first = 0
    if options.resume:
        saved = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        loss.load_state_dict(saved["networks"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["iterations"]
    for parameter in parameters:
        ranks.broadcast_(parameter.data)

    gae = fuse(GAE(gamma=options.gamma, lmbda=0.95, value_network=critic, device=device))

    @fuse
    def update(minibatch):
        terms = loss(minibatch)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
        average_gradients(parameters, ranks)
        nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
        nn.utils.clip_grad_norm_(critic.parameters(), 0.5)
        optimizer.step()

    collector = collect(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * options.iterations,
        device=device,
        auto_register_policy_transforms=False,
    )
    collector.set_seed(seed + first * ranks.world_size)
    for iteration, batch in enumerate(collector, first + 1):
        if iteration > options.iterations:
            break
        optimizer.param_groups[0]["lr"] = options.lr * (1 - (iteration - 1) / options.iterations)
        with torch.no_grad():
            batch = gae(batch).reshape(-1)
        for _ in range(options.epochs):
            shuffled = batch[torch.randperm(frames, device=device)]
            for minibatch in shuffled.split(options.minibatch_size):
                update(minibatch)

        returns = batch["next", "episode_reward"][batch["next", "done"]].cpu()
        total, count = ranks.sum(torch.tensor([returns.sum(), len(returns)]))
        if ranks.rank == 0 and count:
            print(f"iteration {iteration}: episode return {total / count:.1f}")
        if iteration % options.eval_every == 0 or iteration == options.iterations:
            score = ranks.sum(torch.tensor(evaluate(rollout, test_env, actor))) / ranks.world_size
            if ranks.rank == 0:
                print(f"iteration {iteration}: evaluation return {score:.1f}")
                state = {"networks": loss.state_dict(), "optimizer": optimizer.state_dict()}
                unfinished = options.checkpoint.with_suffix(".part")
                torch.save({**state, "iterations": iteration}, unfinished)
                unfinished.replace(options.checkpoint)
    collector.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="torch:CartPole", help="a name that make_env takes")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-envs", type=int, default=32, help="on each rank")
    parser.add_argument("--steps", type=int, default=64, help="of each env in an iteration")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--minibatch-size", type=int, default=512)
    parser.add_argument("--lr", type=float, default=2e-3, help="it falls to zero over the run")
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--eval-every", type=int, default=50, help="iterations; it also saves")
    parser.add_argument("--checkpoint", type=Path, default="ppo.pt")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--stock", action="store_true", help="TorchRL's collector, and no fuse")
    arguments = parser.parse_args()
    with join_ranks(arguments.device) as joined:
        run(arguments, joined)
