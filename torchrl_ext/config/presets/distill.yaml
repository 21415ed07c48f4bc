rollout_steps: 32
total_frames: 50_000
model: {log_std_init: -1.5}
