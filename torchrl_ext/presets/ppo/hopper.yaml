env: {name: "gym:Hopper-v5", num_envs: 8}
rollout_steps: 256
total_frames: 1_000_000
algo: {lr: 3.0e-4, epochs: 10, minibatches: 16, gae_lambda: 0.97, entropy_coef: 0.001}
model: {activation: relu, log_std_init: -0.5}
