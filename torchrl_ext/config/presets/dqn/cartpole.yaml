env: {name: "gym:CartPole-v1"}
total_frames: 100_000
algo:
  lr: 1.0e-3
  lr_schedule: linear
  # A slow drift off the track costs little within a few steps, so targets have to look far ahead.
  gamma: 0.995
  n_step: 16
  batch_size: 64
  tau: 1
  target_every: 128
  random_frames: 1000
  epsilon_end: 0.1
  epsilon_frames: 8000
  buffer_frames: 150_000
model: {hidden: [64, 64], normalize_observations: true}
