env: {name: "mujoco:Ant", num_envs: 8}
rollout_steps: 256
total_frames: 1_000_000
algo: {lr: 3.0e-4, epochs: 10, minibatches: 8, gamma: 0.99, gae_lambda: 0.9}
model: {hidden: [128, 128], activation: elu, log_std_init: -1.5}
