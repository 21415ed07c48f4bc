# torchrl-ext tune sota-implementations/ppo/sweep.yaml
base: ppo/cartpole
overrides: {total_frames: 50_000}
space:
  algo.lr: {loguniform: [1.0e-4, 1.0e-2]}
  algo.clip: {uniform: [0.1, 0.3]}
  model.activation: {choice: [tanh, relu]}
samples: 12
resources: {cpu: 1}  # With gpu: 0.5, two trials share each card.
scheduler: asha
run_dir: sweeps/cartpole
