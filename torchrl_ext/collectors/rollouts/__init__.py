"""`rollout`, the drop-in for `env.rollout`."""
