env: {name: "pettingzoo:classic.tictactoe_v3", num_envs: 64, self_play: true}
rollout_steps: 32
total_frames: 400_000
algo: {lr: 2.0e-3, epochs: 4, minibatches: 4, entropy_coef: 0.1}
model: {hidden: [128, 128], activation: relu, image_layout: flat, normalize_observations: false}
eval: {episodes: 2000}
