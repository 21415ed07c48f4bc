env: {name: "vmas:navigation", num_envs: 128, global_state: true}
rollout_steps: 32
total_frames: 300_000
algo: {lr: 1.0e-3, epochs: 4, minibatches: 8}
eval: {episodes: 200}
