env: {name: "envpool:Breakout-v5", num_envs: 8}
rollout_steps: 128
total_frames: 10_000_000
algo: {lr: 2.5e-4, epochs: 4, minibatches: 4, clip: 0.1, entropy_coef: 0.01}
model: {hidden: [], shared_cnn: true}
eval: {episodes: 10, max_steps: 27_000}
