env: {name: "gym:Walker2d-v5", num_envs: 8}
rollout_steps: 256
total_frames: 1_000_000
algo: {lr: 2.5e-4, epochs: 10, minibatches: 16, gamma: 0.99, gae_lambda: 0.9}
model: {hidden: [128, 128], activation: relu, log_std_init: -1}
