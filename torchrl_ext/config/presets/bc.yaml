rollout_steps: 1  # It collects nothing.
total_frames: 1_280_000
model: {hidden: [256, 256], activation: relu, squash_mean: true, log_std_init: -1.5}
