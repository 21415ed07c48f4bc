env: {name: "gym:Pendulum-v1", num_envs: 4}
rollout_steps: 16
# The entropy's weight learns only in the actor's steps, so it starts low.
algo: {lr: 2.0e-3, lr_schedule: linear, batch_size: 128, alpha_init: 0.1}
model:
  hidden: [128, 128]
  critic_hidden: [192, 192]
  activation: relu
  normalize_observations: false
