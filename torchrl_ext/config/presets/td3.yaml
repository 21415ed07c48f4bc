env: {name: "gym:Pendulum-v1", num_envs: 4}
rollout_steps: 16
model: {hidden: [256, 256], activation: relu, normalize_observations: false}
