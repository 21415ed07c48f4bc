env: {name: "gym:HalfCheetah-v5", num_envs: 8}
rollout_steps: 256
total_frames: 1_000_000
algo: {lr: 3.0e-4, epochs: 10, minibatches: 16, gamma: 0.98, gae_lambda: 0.92}
model: {hidden: [128, 128], activation: relu, log_std_init: -1.5}
