# It needs the package gymnasium-robotics.
env: {name: "gym:gymnasium_robotics:FetchReach-v4", num_envs: 1}
rollout_steps: 50
total_frames: 20_000
algo: {hindsight: true, lr: 1.0e-3, gamma: 0.95, random_frames: 1000, buffer_frames: 100_000}
model: {hidden: [64, 64], normalize_observations: true}
eval: {episodes: 20}
