"""From RSL-RL's config to ours."""

import math
import re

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
        *("actor.rnn_num_layers", "actor.activation", "critic.activation"),
        *("algorithm.optimizer", "algorithm.rnd_cfg", "algorithm.brand_new"),
    }


def test_the_names_of_earlier_versions():
    policy = {"init_noise_std": 0.5, "actor_hidden_dims": [8], "critic_hidden_dims": [4]}
    policy |= {"class_name": "ActorCritic", "activation": "relu", "state_dependent_std": True}
    ours, left = rsl_rl.translate({"policy": policy, "empirical_normalization": True}, 1)
    model = load_config("ppo", ours.items()).model
    assert (model.hidden, model.critic_hidden, model.activation) == ([8], [4], "relu")
    assert model.log_std_init == math.log(0.5) and model.state_dependent_std and not left


def test_the_table_in_the_docs_has_each_field():
    lines = (ROOT / "docs/from-rsl-rl.md").read_text().splitlines()
    pairs = [set(re.findall("`(.*?)`", line)) for line in lines if line.startswith("|")]
    for theirs, ours in (rsl_rl.RENAMED | rsl_rl.OF_BOTH).items():
        assert any({theirs.removeprefix("algorithm."), ours} <= pair for pair in pairs), theirs
