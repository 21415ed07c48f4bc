env: {name: "gym:Hopper-v5"}
total_frames: 100_000
# With the default entropy and one-step targets, it stays near a return of 500.
algo: {n_step: 3, target_entropy: 0}
model: {critic_hidden: [128, 128]}
