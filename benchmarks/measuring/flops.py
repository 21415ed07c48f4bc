"""How many FLOPs of matrix multiplications a frame needs.

A network is a list of the scalar multiplications that each of its layers does for one frame. Only
what an algorithm cannot do without is counted, the same for every contender.
"""

from itertools import pairwise

from workloads.training_tasks import BATCH_SIZE, EPOCHS


def mlp(*widths):
    return [inputs * outputs for inputs, outputs in pairwise(widths)]


def nature_cnn(channels, side, outputs):
    layers = []
    for width, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        side = (side - kernel) // stride + 1
        layers.append(side**2 * kernel**2 * channels * width)
        channels = width
    return layers + mlp(side**2 * channels, 512, outputs)


def forward(network):
    return 2 * sum(network)


def training(network):
    """Forward, the gradients of the weights, and those of the inputs of all but the first layer."""
    return 2 * forward(network) + forward(network[1:])


def ppo(*networks):
    return sum(forward(network) + EPOCHS * training(network) for network in networks)


def off_policy(task, width):
    if task.algorithm == "sac":
        actor = mlp(task.observations, width, width, 2 * task.actions)
        critic = mlp(task.observations + task.actions, width, width, 1)
        # Each critic is trained, gives a target, and passes a gradient back to the actor.
        update = forward(actor) + training(actor) + 2 * (training(critic) + 3 * forward(critic))
    else:
        actor = mlp(task.observations, width, width, task.actions)
        update = training(actor) + 2 * forward(actor)  # Double DQN's target takes two passes.
    return forward(actor) + task.updates_per_frame * BATCH_SIZE * update
