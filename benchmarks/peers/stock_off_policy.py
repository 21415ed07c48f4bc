"""TorchRL's loop for SAC and DQN, as its own examples write it."""

import gymnasium
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import (
    MLP,
    EGreedyModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate
from workloads.training_tasks import BATCH_SIZE, BUFFER_FRAMES, OFF_POLICY_ENVS, OFF_POLICY_STEPS


def learn(task, width, device, compiled=False):
    def mlp(inputs, outputs):
        return MLP(
            inputs, outputs, num_cells=[width] * 2, activation_class=torch.nn.ReLU, device=device
        )

    vector = gymnasium.make_vec(task.env, OFF_POLICY_ENVS, "sync", {"autoreset_mode": "SameStep"})
    env = GymWrapper(vector, categorical_action_encoding=True)
    if task.algorithm == "sac":
        moments = torch.nn.Sequential(mlp(3, 2), NormalParamExtractor())
        policy = ProbabilisticActor(
            TensorDictModule(moments, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": -2.0, "high": 2.0},
        )
        critic = ValueOperator(mlp(4, 1), ["observation", "action"])
        loss = SACLoss(policy, critic, loss_function="l2", target_entropy=-1)
    else:
        spec = env.action_spec_unbatched.to(device)
        values = QValueActor(mlp(4, 2), spec=spec, action_space="categorical")
        policy = TensorDictSequential(values, EGreedyModule(spec, 0.1, 0.1, device=device))
        loss = DQNLoss(values, double_dqn=True, action_space="categorical")
    targets, optimizer = SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), 3e-4)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(BUFFER_FRAMES, device=device), batch_size=BATCH_SIZE
    )
    frames = OFF_POLICY_ENVS * OFF_POLICY_STEPS
    options = {"policy_device": device, "auto_register_policy_transforms": False}
    batches = iter(
        Collector(env, policy, frames_per_batch=frames, compile_policy=compiled, **options)
    )

    def update(minibatch):
        terms = loss(minibatch)
        optimizer.zero_grad()
        sum(value for name, value in terms.items() if name.startswith("loss")).backward()
        optimizer.step()
        targets.step()

    if compiled:
        update = torch.compile(update)

    def run():
        buffer.extend(next(batches).reshape(-1))
        for _ in range(round(frames * task.updates_per_frame)):
            update(buffer.sample())
        return frames

    return run
