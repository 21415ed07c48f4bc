env: {name: "gym:CartPole-v1", num_envs: 8}
rollout_steps: 64
total_frames: 100_000
algo: {lr: 1.0e-3, epochs: 10, minibatches: 4, entropy_coef: 0.01}
model: {normalize_observations: false}
