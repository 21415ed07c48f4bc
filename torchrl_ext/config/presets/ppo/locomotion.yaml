# RSL-RL's usual settings for legged robots. Name the task with env.name.
env: {num_envs: 4096, random_first_lengths: true}
rollout_steps: 24
total_frames: 147_456_000
algo:
  lr: 1.0e-3
  lr_schedule: adaptive
  epochs: 5
  minibatches: 4
  value_clip: 0.2
  value_coef: 1
  entropy_coef: 0.005
  max_grad_norm: 1
  adam_eps: 1.0e-8
  separate_grad_norms: true
  normalize_rewards: false
model:
  hidden: [512, 256, 128]
  activation: elu
  init: uniform
  std_type: scalar
  scale_actions: false
checkpoint: {every_frames: 4_915_200}
