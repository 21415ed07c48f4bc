env: {name: "gym:Hopper-v5", num_envs: 8}
rollout_steps: 256
total_frames: 1_000_000
algo: {lr: 4.0e-4, epochs: 10, minibatches: 16, gamma: 0.995, entropy_coef: 0.002}
model: {hidden: [128, 128], activation: relu}
