"""From RSL-RL's config to ours."""

import math
import re
from dataclasses import MISSING
from types import SimpleNamespace

import pytest
from support.launch import ROOT

from torchrl_ext.config import rsl_rl
from torchrl_ext.config.loading import load_config

NETWORK = {"hidden_dims": (512, 256, 128), "activation": "elu", "obs_normalization": True}
USUAL = {
    **{"num_steps_per_env": 24, "max_iterations": 1500, "save_interval": 50, "logger": "wandb"},
    "actor": {**NETWORK, "distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1}},
    "critic": {**NETWORK, "distribution_cfg": None},
    "algorithm": {
        **{"num_learning_epochs": 5, "num_mini_batches": 4, "learning_rate": 1e-3, "gamma": 0.99},
        **{"schedule": "adaptive", "lam": 0.95, "entropy_coef": 0.005, "desired_kl": 0.01},
        **{"max_grad_norm": 1, "value_loss_coef": 1, "clip_param": 0.2, "optimizer": "adam"},
        **{"use_clipped_value_loss": True, "normalize_advantage_per_mini_batch": False},
    },
}


def test_the_preset_has_its_usual_settings():
    ours, left = rsl_rl.translate(USUAL, 4096)
    groups = {"model.actor_keys": None, "model.critic_hidden": None, "env.num_envs": 4096}
    assert load_config("ppo", (ours | groups).items()) == load_config("ppo/locomotion")
    assert not left


def test_what_has_no_equal_is_named():
    actor = {**NETWORK, "rnn_type": "gru", "rnn_num_layers": 2, "activation": "selu"}
    algorithm = {"optimizer": "sgd", "rnd_cfg": {"weight": 1}, "brand_new": 3, "schedule": "fixed"}
    ours, left = rsl_rl.translate({"actor": actor, "critic": NETWORK, "algorithm": algorithm}, 1)
    assert (ours["model.recurrent"], ours["algo.lr_schedule"]) == ("gru", "constant")
    assert left.keys() == {
        *("actor.rnn_num_layers", "actor.activation", "critic.rnn_type"),
        *("algorithm.optimizer", "algorithm.rnd_cfg", "algorithm.brand_new"),
    }


def test_the_names_of_earlier_versions():
    policy = {"init_noise_std": 0.5, "actor_hidden_dims": [8], "critic_hidden_dims": [4]}
    policy |= {"class_name": "ActorCritic", "activation": "relu", "state_dependent_std": True}
    ours, left = rsl_rl.translate({"policy": policy, "empirical_normalization": True}, 1)
    model = load_config("ppo", ours.items()).model
    assert (model.hidden, model.critic_hidden, model.activation) == ([8], [4], "relu")
    assert model.log_std_init == math.log(0.5) and model.state_dependent_std and not left


GAUSSIAN = {"class_name": "GaussianDistribution", "init_std": 0.5, "std_type": "log"}
ISAAC_LAB_MODEL = {
    **{"class_name": "MLPModel", **NETWORK, "distribution_cfg": None, "stochastic": MISSING},
    **{"init_noise_std": MISSING, "noise_std_type": "scalar", "state_dependent_std": False},
}
MJLAB_MODEL = {
    **{"class_name": "MLPModel", **NETWORK, "distribution_cfg": None, "cnn_cfg": None},
    **{"rnn_type": None, "rnn_hidden_dim": 256, "rnn_num_layers": 1},
}


def translated(model, actor=(), critic=(), **more):
    actor = {**model, "distribution_cfg": GAUSSIAN, **dict(actor)}
    return rsl_rl.translate({**USUAL, "actor": actor, "critic": model | dict(critic), **more}, 1)


@pytest.mark.parametrize("model", [ISAAC_LAB_MODEL, MJLAB_MODEL], ids=["isaaclab", "mjlab"])
@pytest.mark.parametrize(
    ("actor", "critic", "named"),
    [
        ({}, {}, {}),
        ({"activation": "Swish"}, {"activation": "swish", "stochastic": False}, {}),
        ({"class_name": "rsl_rl.models:MLPModel"}, {"rnn_hidden_dim": 8, "rnn_num_layers": 2}, {}),
        ({"class_name": "RNNModel"}, {"class_name": "RNNModel", "rnn_type": "lstm"}, {}),
        ({"class_name": "mine:MLPModel"}, {}, {"actor.class_name": "mine:MLPModel"}),
        ({}, {"obs_normalization": False}, {"critic.obs_normalization": False}),
        ({"obs_normalization": False}, {}, {"critic.obs_normalization": True}),
        ({"class_name": "RNNModel", "rnn_type": "gru"}, {}, {"critic.rnn_type": None}),
        ({}, {"class_name": "RNNModel"}, {"critic.rnn_type": "lstm"}),
        (
            {"rnn_type": "gru"},
            {"rnn_type": "gru", "rnn_hidden_dim": 8},
            {"critic.rnn_hidden_dim": 8},
        ),
        ({"dropout": 0, "bias": False}, {}, {"actor.dropout": 0, "actor.bias": False}),
        (
            {"distribution_cfg": GAUSSIAN | {"learn_std": False, "std_range": (1e-6, 1e6)}},
            {},
            {"actor.distribution_cfg.learn_std": False},
        ),
        (
            {"distribution_cfg": {"class_name": "SquashedGaussianDistribution", "init_std": None}},
            {},
            {"actor.distribution_cfg.class_name": "SquashedGaussianDistribution"},
        ),
    ],
)
def test_just_the_fields_in_which_a_network_differs_are_named(model, actor, critic, named):
    assert translated(model, actor, critic)[1] == named


def test_a_former_field_counts_only_without_its_successor():
    former = {"stochastic": True, "init_noise_std": 2.0, "state_dependent_std": True}
    policy = {"class_name": "ActorCriticRecurrent", "actor_obs_normalization": False}
    ours, left = translated(ISAAC_LAB_MODEL, former, policy=policy)
    assert (ours["model.log_std_init"], ours["model.std_type"]) == (math.log(0.5), "log")
    assert not (ours.get("model.state_dependent_std") or ours["model.recurrent"] or left)

    ours, left = translated(ISAAC_LAB_MODEL, former | {"distribution_cfg": None})
    assert (ours["model.log_std_init"], ours["model.std_type"]) == (math.log(2), "scalar")
    assert ours["model.state_dependent_std"] and not left

    ours, left = rsl_rl.translate({"policy": policy, "empirical_normalization": True}, 1)
    assert (ours["model.recurrent"], ours["model.recurrent_size"]) == ("lstm", 256)
    assert not ours["model.normalize_observations"] and left == {"critic.obs_normalization": True}


def test_without_a_desired_kl_the_learning_rate_is_constant():
    algorithm = USUAL["algorithm"] | {"desired_kl": None, "grad_reduce_bucket_mb": 25}
    ours, left = translated(MJLAB_MODEL, algorithm=algorithm)
    assert load_config("ppo", ours.items()).algo.lr_schedule == "constant" and not left


@pytest.mark.parametrize(
    ("env", "group"),
    [
        ({"observations": SimpleNamespace(policy=object(), critic=object())}, "critic"),
        ({"observations": SimpleNamespace(policy=object(), critic=None)}, "policy"),
        ({"state_space": 12}, "critic"),
        ({"state_space": 0}, "policy"),
    ],
)
def test_the_critic_sees_its_own_group_if_the_env_has_one(env, group):
    assert rsl_rl.default_critic_group(SimpleNamespace(**env)) == group


def test_the_table_in_the_docs_has_each_field():
    lines = (ROOT / "docs/from-rsl-rl.md").read_text().splitlines()
    pairs = [set(re.findall("`(.*?)`", line)) for line in lines if line.startswith("|")]
    for theirs, ours in (rsl_rl.RENAMED | rsl_rl.OF_BOTH).items():
        assert any({theirs.removeprefix("algorithm."), ours} <= pair for pair in pairs), theirs
