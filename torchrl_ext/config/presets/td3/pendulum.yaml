env: {name: "gym:Pendulum-v1"}
total_frames: 30_000
algo: {lr: 1.0e-3, gamma: 0.98, random_frames: 2000, buffer_frames: 100_000}
model: {hidden: [64, 64]}
eval: {episodes: 100}
