"""Run by torchrun: fused updates that average gradients equal plain ones."""

import torch
from support.twins import Learner, compare
from torch import nn

from torchrl_ext.distributed import join_ranks


def train(update, learner):
    generator = torch.Generator().manual_seed(ranks.rank)
    losses = [update(torch.randn(5, 3, generator=generator)) for _ in range(8)]
    weights = nn.utils.parameters_to_vector(learner.model.parameters()).detach()
    assert torch.equal(weights, ranks.broadcast_(weights.clone()))
    return losses, learner.state()


def through_ranks(wrap):
    learner = Learner()

    @wrap
    def update(x):
        learner.optimizer.zero_grad()
        (loss := learner.loss(x)).backward()
        gradients = [parameter.grad for parameter in learner.model.parameters()]
        flat = ranks.average_(nn.utils.parameters_to_vector(gradients))
        for gradient, part in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view_as(gradient))
        learner.optimizer.step()
        if x[0, 0] > 0.5:  # The ranks meet this branch at different calls.
            loss = loss * 2
        return (ranks.sum(loss) / ranks.world_size).item()

    return train(update, learner)


def through_ddp(wrap):
    learner = Learner()
    learner.model = nn.parallel.DistributedDataParallel(learner.model)
    return train(wrap(learner.update), learner)


with join_ranks("cpu") as ranks:
    compare(through_ranks)
    compare(through_ddp, "DistributedDataParallel")
    print("agreed")
