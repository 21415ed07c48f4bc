"""TorchRL's losses on tiny networks, each with its batches and the update of its targets.

`CASES` maps a name to a function that builds a `Case`. A name starts with that of the loss's class,
and what follows a dash tells variants apart. Nothing here comes from `torchrl_ext`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.envs.model_based.dreamer import DreamerEnv
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble

BATCH, WIDTH, OBSERVATIONS, ACTIONS = 16, 16, 5, 3
AGENTS, HORIZON, LATENT, BINS = 2, 3, 4, 7
SPEC = Bounded(-1.0, 1.0, (ACTIONS,))


@dataclasses.dataclass
class Case:
    """`terms` stands for the call of the loss, where that takes more or returns more."""

    loss: objectives.LossModule
    draw: Callable
    update_targets: Callable | None = None
    terms: Callable | None = None


def soft(loss, draw, **kwargs):
    return Case(loss, draw, objectives.SoftUpdate(loss, eps=0.95).step, **kwargs)


def hard(loss, draw):
    return Case(loss, draw, objectives.HardUpdate(loss, value_network_update_interval=7).step)


# Networks. Their activations are smooth, so that rounding flips no gradient.


class Net(nn.Sequential):
    """One hidden layer on its joined inputs, and then the given modules."""

    def __init__(self, inputs, outputs, *after):
        super().__init__(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs), *after)

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])


def gaussian(keys=("observation",), inputs=OBSERVATIONS, distribution=modules.TanhNormal):
    network = Net(inputs, 2 * ACTIONS, NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, list(keys), ["loc", "scale"]),
        ["loc", "scale"],
        spec=SPEC,
        distribution_class=distribution,
        default_interaction_type="random",
        return_log_prob=True,
    )


def categorical(distribution=modules.OneHotCategorical):
    return modules.ProbabilisticActor(
        TensorDictModule(Net(OBSERVATIONS, ACTIONS), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=distribution,
        default_interaction_type="random",
        return_log_prob=True,
    )


def deterministic():
    return TensorDictModule(Net(OBSERVATIONS, ACTIONS, nn.Tanh()), ["observation"], ["action"])


def value(keys=("observation",), inputs=OBSERVATIONS):
    return modules.ValueOperator(Net(inputs, 1), list(keys))


def q_value(outputs=1):
    return modules.ValueOperator(Net(OBSERVATIONS + ACTIONS, outputs), ["observation", "action"])


def q_table(key):
    return TensorDictModule(Net(OBSERVATIONS, ACTIONS), ["observation"], [key])


def greedy():
    return modules.QValueActor(Net(OBSERVATIONS, ACTIONS), spec=OneHot(ACTIONS))


# Batches


def actions(*shape):
    return 0.9 * SPEC.rand(shape)


def transitions(shape=(BATCH,), spec=None, ends=0.2):
    done = torch.rand(*shape, 1) < ends
    return TensorDict(
        observation=torch.randn(*shape, OBSERVATIONS),
        action=actions(*shape) if spec is None else spec.rand(shape),
        next={
            "observation": torch.randn(*shape, OBSERVATIONS),
            "reward": torch.randn(*shape, 1),
            "done": done,
            "terminated": done & (torch.rand(*shape, 1) < 0.5),
        },
        batch_size=shape,
    )


def choices():
    return transitions(spec=OneHot(ACTIONS, dtype=torch.int64))


def sequences():
    return transitions((BATCH, HORIZON))


def noise(shape, **sizes):
    return TensorDict({key: torch.randn(*shape, size) for key, size in sizes.items()}, shape)


def scored(shape=(BATCH,), spec=None):
    batch = transitions(shape, spec).update(noise(shape, advantage=1, value_target=1))
    return batch.set("action_log_prob", 0.3 * torch.randn(shape) - (1 if spec else 2))


# Losses


def on_policy(kind, **kwargs):
    return Case(kind(gaussian(), value(), **kwargs), scored)


def discrete_ppo():
    actor = categorical(torch.distributions.Categorical)
    return Case(objectives.ClipPPOLoss(actor, value()), lambda: scored(spec=Categorical(ACTIONS)))


def penalised_ppo():
    def draw():
        old = noise((BATCH,), loc=ACTIONS, scale=ACTIONS) * 0.1
        return scored().update(old.set("scale", old["scale"].exp()))

    # The target lies among the divergences that come up, so that beta moves both ways.
    actor = gaussian(distribution=modules.IndependentNormal)
    loss = objectives.KLPENPPOLoss(actor, value(), dtarg=0.2, increment=1.1, decrement=0.9)
    return Case(loss, draw)


def multi_agent_ppo(kind, centralized, **kwargs):
    def draw():
        agents = scored((BATCH, AGENTS))
        agents.batch_size = [BATCH]
        return agents

    network = modules.MultiAgentMLP(
        OBSERVATIONS, 1, AGENTS, centralized=centralized, share_params=True, num_cells=[WIDTH]
    )
    return Case(kind(gaussian(), modules.ValueOperator(network), **kwargs), draw)


def distributional_dqn():
    support = torch.linspace(-3, 3, BINS)
    network = Net(OBSERVATIONS, BINS * ACTIONS, nn.Unflatten(-1, (BINS, ACTIONS)))
    actor = modules.DistributionalQValueActor(network, support, spec=OneHot(ACTIONS))
    return hard(objectives.DistributionalDQNLoss(actor, gamma=0.9), choices)


def cross_q():
    size = OBSERVATIONS + ACTIONS
    network = Net(size, WIDTH, modules.BatchRenorm1d(WIDTH, warmup_steps=50), nn.Linear(WIDTH, 1))
    network[2].bias = None  # The norm cancels it, so its gradient would be nothing but rounding.
    critic = modules.ValueOperator(network, ["observation", "action"])
    return Case(objectives.CrossQLoss(gaussian(), critic), transitions)


def discrete_sac():
    critic = q_table("action_value")
    loss = objectives.DiscreteSACLoss(
        categorical(), critic, action_space="one-hot", num_actions=ACTIONS
    )
    return soft(loss, choices)


def discrete_iql():
    critic = q_table("state_action_value")
    loss = objectives.DiscreteIQLLoss(categorical(), critic, value(), action_space="one-hot")
    return soft(loss, choices)


def q_mixer():
    def draw():
        batch, agents = transitions(), transitions((BATCH, AGENTS), Categorical(ACTIONS))
        batch["agents"] = agents.select("observation", "action")
        batch["next", "agents"] = agents["next"].select("observation")
        return batch.exclude("action")

    keys = [("agents", key) for key in ("action", "action_value", "chosen_action_value")]
    local = TensorDictSequential(
        TensorDictModule(Net(OBSERVATIONS, ACTIONS), [("agents", "observation")], [keys[1]]),
        modules.QValueModule("categorical", action_value_key=keys[1], out_keys=keys),
    )
    network = modules.QMixer((OBSERVATIONS,), WIDTH, AGENTS, "cpu")
    mixer = TensorDictModule(network, [keys[2], "observation"], ["chosen_action_value"])
    return soft(objectives.QMixerLoss(local, mixer, action_space="categorical"), draw)


def diffusion_bc():
    network = Net(ACTIONS + OBSERVATIONS + 1, ACTIONS)
    actor = modules.DiffusionActor(ACTIONS, score_network=network, num_steps=5)
    return Case(objectives.DiffusionBCLoss(actor), transitions)


def fql():
    flow = modules.FlowMatchingPolicy(Net(OBSERVATIONS + ACTIONS + 1, ACTIONS), ACTIONS, 2)
    actor = modules.OneStepPolicy(Net(OBSERVATIONS + ACTIONS, ACTIONS), ACTIONS)
    return soft(objectives.FQLLoss(flow, actor, q_value()), transitions)


def transitive_q():
    def draw():  # Each row has a state, a subgoal, a goal and the policy's goal.
        offsets = torch.randint(1, 4, (BATCH, 4)).cumsum(1)
        return transitions((BATCH, 4)).set("step_offset", offsets - offsets[:, :1])

    actor = gaussian(["observation", "goal"], 2 * OBSERVATIONS, modules.IndependentNormal)
    critic = value(["observation", "goal", "action"], 2 * OBSERVATIONS + ACTIONS)
    return soft(objectives.TransitiveQLoss(actor, critic), draw)


class Chunker(nn.Module):
    """Stands for ACT's transformer: an autoencoder of chunks of actions."""

    def __init__(self):
        super().__init__()
        self.encode = Net(OBSERVATIONS + HORIZON * ACTIONS, 2 * LATENT)
        self.decode = Net(OBSERVATIONS + LATENT, HORIZON * ACTIONS)

    def forward(self, observation, chunk):
        mu, log_var = self.encode(observation, chunk.flatten(-2)).chunk(2, -1)
        latent = mu + torch.randn_like(mu) * (log_var / 2).exp()
        return self.decode(observation, latent).view_as(chunk), mu, log_var


def act():
    keys = ["observation", "action_chunk"], ["action_pred", "mu", "log_var"]
    loss = objectives.ACTLoss(TensorDictModule(Chunker(), *keys))
    key = loss.tensor_keys.action_chunk
    return Case(loss, lambda: transitions().set(key, actions(BATCH, HORIZON)))


def gail(**kwargs):
    def draw():
        collected = noise((BATCH,), collector_observation=OBSERVATIONS, collector_action=ACTIONS)
        return transitions().update(collected)

    network = Net(OBSERVATIONS + ACTIONS, 1, nn.Sigmoid())
    discriminator = TensorDictModule(network, ["observation", "action"], ["d_logits"])
    return Case(objectives.GAILLoss(discriminator, **kwargs), draw)


def latents(shape=(BATCH,)):
    return noise(shape, state=LATENT, belief=LATENT)


def dreamer_actor(kind, **kwargs):
    keys = ["state", "belief"]
    dynamics = Net(2 * LATENT + ACTIONS, 2 * LATENT, NormalParamExtractor())
    world = modules.WorldModelWrapper(
        TensorDictModule(dynamics, [*keys, "action"], keys),
        TensorDictModule(Net(2 * LATENT, 1), keys, ["reward"]),
    )
    env = DreamerEnv(world, (LATENT,), (LATENT,))
    env.observation_spec = Composite({key: Unbounded(LATENT) for key in keys})
    env.state_spec, env.action_spec = env.observation_spec.clone(), SPEC.clone()
    env.reward_spec = Unbounded(1)
    actor, critic = gaussian(keys, 2 * LATENT), value(keys, 2 * LATENT)
    loss = kind(actor, critic, env, imagination_horizon=HORIZON, **kwargs)

    def terms(batch):
        result, imagined = loss(batch)
        return result.set("lambda_target", imagined["lambda_target"])

    return Case(loss, latents, terms=terms)


def imagined():
    return latents((BATCH, HORIZON)).update(noise((BATCH, HORIZON), lambda_target=1))


def dreamer_value():
    loss = objectives.DreamerValueLoss(value(["state", "belief"], 2 * LATENT))
    return Case(loss, imagined, terms=lambda batch: loss(batch)[0])


def dreamer_v3_value():
    critic = TensorDictSequential(
        TensorDictModule(Net(2 * LATENT, BINS), ["state", "belief"], ["state_value_logits"]),
        TensorDictModule(lambda x: x.mean(-1, True), ["state_value_logits"], ["state_value"]),
    )
    loss = objectives.DreamerV3ValueLoss(
        critic, "two_hot", num_value_bins=BINS, slow_critic_regularization=1.0
    )
    return soft(loss, imagined, terms=lambda batch: loss(batch)[0])


class Prior(Net):
    """TD-MPC2's policy: an action, its mean and log-scale, and its entropy plain and scaled."""

    def forward(self, latent):
        mean, log_std = super().forward(latent).chunk(2, -1)
        entropy = log_std.sum(-1, keepdim=True)
        action = (mean + torch.randn_like(mean) * log_std.exp()).tanh()
        return action, mean, log_std, entropy, entropy * ACTIONS


def td_mpc2():
    keys = ["latent", "action"]
    world = modules.WorldModel(
        TensorDictModule(Net(OBSERVATIONS, LATENT), ["observation"], ["latent"]),
        TensorDictModule(Net(LATENT + ACTIONS, LATENT), keys, [("next", "latent")]),
        TensorDictModule(Net(LATENT + ACTIONS, BINS), keys, [("next", "reward_logits")]),
    )
    outputs = ["action", "mean", "log_std", "entropy", "scaled_entropy"]
    prior = TensorDictModule(Prior(LATENT, 2 * ACTIONS), ["latent"], outputs)
    networks = [Net(LATENT + ACTIONS, BINS) for _ in range(3)]
    critics = TdMpc2QEnsemble(networks, num_bins=BINS, vmin=-3, vmax=3)
    loss = objectives.TdMpc2Loss(world, prior, critics, horizon=HORIZON)

    def terms(batch):
        model, parts = loss.model_loss(batch)
        actor, result = loss.actor_loss_from_latents(parts["actor_latents"])
        return result.update({"loss_model": model, "loss_actor": actor})

    return Case(loss, sequences, partial(critics.soft_update_target, 0.05), terms)


def actor_critic(kind, actor, *critics, **kwargs):
    return lambda: soft(kind(actor(), *(critic() for critic in critics), **kwargs), transitions)


CASES = {
    "A2CLoss": partial(on_policy, objectives.A2CLoss),
    "PPOLoss": partial(on_policy, objectives.PPOLoss),
    "ClipPPOLoss": partial(on_policy, objectives.ClipPPOLoss, normalize_advantage=True),
    "ClipPPOLoss-discrete": discrete_ppo,
    "KLPENPPOLoss": penalised_ppo,
    "MAPPOLoss": lambda: multi_agent_ppo(
        objectives.MAPPOLoss, True, value_norm=modules.PopArtValueNorm(shape=1)
    ),
    "IPPOLoss": partial(multi_agent_ppo, objectives.IPPOLoss, False),
    "ReinforceLoss": partial(on_policy, objectives.ReinforceLoss),
    "DQNLoss": lambda: hard(objectives.DQNLoss(greedy(), double_dqn=True), choices),
    "DistributionalDQNLoss": distributional_dqn,
    "DDPGLoss": actor_critic(objectives.DDPGLoss, deterministic, q_value),
    "TD3Loss": actor_critic(objectives.TD3Loss, deterministic, q_value, action_spec=SPEC),
    "TD3BCLoss": actor_critic(objectives.TD3BCLoss, deterministic, q_value, action_spec=SPEC),
    "SACLoss": actor_critic(objectives.SACLoss, gaussian, q_value),
    "DiscreteSACLoss": discrete_sac,
    "REDQLoss": actor_critic(objectives.REDQLoss, gaussian, q_value, num_qvalue_nets=4),
    "CrossQLoss": cross_q,
    "TQCLoss": actor_critic(objectives.TQCLoss, gaussian, partial(q_value, 5), num_qvalue_nets=2),
    "CQLLoss": actor_critic(objectives.CQLLoss, gaussian, q_value, num_random=2),
    "DiscreteCQLLoss": lambda: soft(objectives.DiscreteCQLLoss(greedy()), choices),
    "IQLLoss": actor_critic(objectives.IQLLoss, gaussian, q_value, value),
    "DiscreteIQLLoss": discrete_iql,
    "QMixerLoss": q_mixer,
    "BCLoss": lambda: Case(objectives.BCLoss(gaussian()), transitions),
    "DiffusionBCLoss": diffusion_bc,
    "FQLLoss": fql,
    "TransitiveQLoss": transitive_q,
    "DTLoss": lambda: Case(objectives.DTLoss(deterministic()), sequences),
    "OnlineDTLoss": lambda: Case(objectives.OnlineDTLoss(gaussian()), sequences),
    "ACTLoss": act,
    "GAILLoss": gail,
    "GAILLoss-penalty": partial(gail, use_grad_penalty=True),
    "RNDLoss": lambda: Case(
        objectives.RNDLoss(Net(OBSERVATIONS, LATENT), Net(OBSERVATIONS, LATENT)), transitions
    ),
    "DreamerActorLoss": partial(dreamer_actor, objectives.DreamerActorLoss),
    "DreamerValueLoss": dreamer_value,
    "DreamerV3ActorLoss": partial(dreamer_actor, objectives.DreamerV3ActorLoss),
    "DreamerV3ValueLoss": dreamer_v3_value,
    "TdMpc2Loss": td_mpc2,
}
