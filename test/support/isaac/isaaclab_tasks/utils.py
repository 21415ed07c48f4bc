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
