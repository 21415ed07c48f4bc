from dataclasses import MISSING
from types import SimpleNamespace

PHYSICS = {f"physics={name}": name for name in ("newton_mjwarp", "physx", "isaacsim_physx")}


def parse_env_cfg(task_name, device=None, num_envs=None, use_fabric=None, overrides=()):
    sim = SimpleNamespace(device=device, physics="newton_mjwarp")
    for override in overrides:
        if override not in PHYSICS:
            raise ValueError(f"Unknown preset: {override}")
        sim.physics = PHYSICS[override]
    flags = {"compute_final_obs": False, "is_finite_horizon": False}
    return SimpleNamespace(scene=SimpleNamespace(num_envs=num_envs), sim=sim, limit=12, **flags)


def resolve_task_config(task_name, agent_cfg_entry_point, play_mode=False, overrides=None):
    assert overrides is not None, "It would read the command line."
    if "Direct" in task_name:
        raise ValueError(f"Could not find the entry point {agent_cfg_entry_point}.")
    network = {"hidden_dims": [8], "activation": "elu", "stochastic": MISSING}
    agent = {"num_steps_per_env": 6, "max_iterations": 3, "clip_actions": 2.0, "policy": MISSING}
    agent |= {"actor": network, "critic": {**network, "hidden_dims": [5]}}
    return None, {**agent, "algorithm": {"learning_rate": 0.002, "optimizer": "sgd"}}
