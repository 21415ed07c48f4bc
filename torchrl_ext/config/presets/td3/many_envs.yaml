# For another task, set model.action_range if its actions have no bounds.
env: {name: "torch:Pendulum", num_envs: 1024, random_first_lengths: true}
rollout_steps: 4
total_frames: 1_000_000
algo:
  lr: 2.0e-3
  gamma: 0.98
  n_step: 3
  atoms: 51
  value_range: [-500, 0]
  batch_size: 1024
  updates_per_frame: 0.002
  random_frames: 20_000
  tau: 0.1
  exploration_noise: 0.3
model: {hidden: [64, 64], critic_hidden: [128, 128], normalize_observations: true}
eval: {episodes: 100}
