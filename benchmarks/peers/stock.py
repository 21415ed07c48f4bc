"""TorchRL as it ships."""

import torch
import workloads
from torchrl.collectors import Collector
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from workloads.training_tasks import EPOCHS, MINIBATCHES, STEPS


def placement(env, device):
    """With an env on an accelerator, everything stays there. Otherwise only the policy goes."""
    on_accelerator = env.device is not None and env.device.type != "cpu"
    return {"device" if on_accelerator else "policy_device": device}


def collect(env, policy, steps, device, cls=Collector, **options):
    frames = steps * env.batch_size.numel()
    collector = cls(
        env,
        policy.to(device),
        frames_per_batch=frames,
        auto_register_policy_transforms=False,
        **placement(env, device),
        **options,
    )
    batches = iter(collector)
    return lambda: next(batches).numel()


def collect_compiled(env, policy, steps, device):
    return collect(env.compile(), policy, steps, device, compile_policy=True)


def ppo(task, num_envs, device, compiled=False):
    """`compiled` compiles what TorchRL's own scripts do: the policy, GAE and the update."""
    actor = workloads.continuous_policy(task.observations, task.actions, task.hidden).to(device)
    network = MLP(task.observations, 1, num_cells=task.hidden, activation_class=torch.nn.Tanh)
    critic = ValueOperator(network, ["observation"]).to(device)
    env, frames = task.factory(num_envs, device), num_envs * STEPS
    options = {"auto_register_policy_transforms": False, **placement(env, device)}
    batches = iter(
        Collector(env, actor, frames_per_batch=frames, compile_policy=compiled, **options)
    )
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=device, vectorized=not compiled)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)

    def update(minibatch):
        losses = loss(minibatch)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()

    if compiled:
        gae, update = torch.compile(gae), torch.compile(update)

    def run():
        with torch.no_grad():
            batch = gae(next(batches)).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=device).chunk(MINIBATCHES):
                update(batch[rows])
        return frames

    return run
