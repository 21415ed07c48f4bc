env: {name: "gym:HalfCheetah-v5"}
total_frames: 200_000
algo: {lr: 7.0e-4, random_frames: 10_000, buffer_frames: 200_000}
model: {hidden: [128, 128]}
