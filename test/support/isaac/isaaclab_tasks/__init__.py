"""A stand-in for Isaac Lab's tasks. They are registered by name, so that no env is imported."""

import gymnasium

for kind in ("Manager", "Direct"):
    gymnasium.register(f"Isaac-{kind}-v0", f"isaaclab_tasks.envs:{kind}", disable_env_checker=True)
