env: {name: "gym:CartPole-v1"}
total_frames: 60_000
algo:
  lr: 1.0e-3
  lr_schedule: linear
  # A slow drift off the track costs little within a few steps, so targets have to look far ahead.
  gamma: 0.995
  n_step: 24
  tau: 0.05
  alpha_init: 5
  target_entropy: 0.45
  batch_size: 64
  updates_per_frame: 0.25
  random_frames: 1000
  buffer_frames: 100_000
model: {hidden: [64, 64], normalize_observations: true}
