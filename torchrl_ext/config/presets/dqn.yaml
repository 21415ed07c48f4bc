env: {name: "gym:CartPole-v1", num_envs: 4}
rollout_steps: 32
algo: {batch_size: 128, updates_per_frame: 0.25, buffer_frames: 100_000, max_grad_norm: 10}
model: {hidden: [128, 128], activation: relu, normalize_observations: false}
