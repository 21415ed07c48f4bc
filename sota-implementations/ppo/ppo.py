"""PPO from TorchRL's modules and loss, with torchrl_ext's devices, envs, ranks and collector.

python ppo.py
torchrun --nproc_per_node 2 ppo.py
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import RewardSum
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_ext import SyncDataCollector, make_env
from torchrl_ext.distributed import join_ranks

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES = 32, 64, 4, 4


def make_networks(env, device):
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.n
    logits = TensorDictModule(MLP(inputs, actions, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]), ["observation"])
    return actor.to(device), critic.to(device)


def average_gradients(parameters, ranks):
    gradients = [parameter.grad for parameter in parameters]
    flat = ranks.average_(torch.nn.utils.parameters_to_vector(gradients))
    torch.nn.utils.vector_to_parameters(flat, gradients)


def run(options, ranks):
    device, frames = ranks.device.torch, NUM_ENVS * STEPS
    env = make_env(options.env, NUM_ENVS, device).append_transform(RewardSum())
    torch.manual_seed(options.seed)  # The same weights on every rank.
    actor, critic = make_networks(env, device)
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=device)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, functional=False)
    optimizer = torch.optim.Adam(parameters := list(loss.parameters()), 2e-3)

    collector = SyncDataCollector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * options.iterations,
        device=device,
        auto_register_policy_transforms=False,
    )
    collector.set_seed(options.seed * ranks.world_size + ranks.rank)  # Other data on each.
    for iteration, batch in enumerate(collector, 1):
        with torch.no_grad():
            batch = gae(batch).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=device).chunk(MINIBATCHES):
                terms = loss(batch[rows])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                average_gradients(parameters, ranks)
                torch.nn.utils.clip_grad_norm_(parameters, 0.5)
                optimizer.step()
        returns = batch["next", "episode_reward"][batch["next", "done"]].cpu()
        total, count = ranks.sum(torch.tensor([returns.sum(), len(returns)]))
        if ranks.rank == 0 and count:
            print(f"iteration {iteration}: episode return {total / count:.1f}")
    collector.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="torch:CartPole", help="one with discrete actions")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with join_ranks(arguments.device) as joined:
        run(arguments, joined)
