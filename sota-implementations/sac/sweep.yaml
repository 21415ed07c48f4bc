# torchrl-ext tune sota-implementations/sac/sweep.yaml
base: sac/pendulum
space:
  algo.tau: {grid: [0.005, 0.02]}
  seed: {grid: [1, 2, 3]}
run_dir: sweeps/pendulum
