env: {name: "gym:CartPole-v1"}
total_frames: 150_000
algo: {lr: 1.0e-3, lr_schedule: linear, updates_per_frame: 0.5, random_frames: 1000, epsilon_frames: 20_000, buffer_frames: 150_000}
model: {hidden: [64, 64]}
