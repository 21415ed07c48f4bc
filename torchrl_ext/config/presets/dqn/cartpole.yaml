env: {name: "gym:CartPole-v1"}
total_frames: 100_000
algo:
  lr: 2.0e-3
  lr_schedule: linear
  batch_size: 64
  updates_per_frame: 0.5
  tau: 1
  target_every: 128
  random_frames: 1000
  epsilon_end: 0.04
  epsilon_frames: 8000
  buffer_frames: 150_000
