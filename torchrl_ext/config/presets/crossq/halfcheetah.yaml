env: {name: "gym:HalfCheetah-v5"}
total_frames: 100_000
algo: {updates_per_frame: 2}
