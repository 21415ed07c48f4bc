env: {name: "gym:Pendulum-v1", num_envs: 16}
rollout_steps: 128
total_frames: 200_000
algo: {lr: 1.0e-3, epochs: 10, minibatches: 16, gamma: 0.95}
eval: {episodes: 100}
