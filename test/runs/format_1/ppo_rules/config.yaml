env:
  name: 'gym:support.kept:Noise-v0'  # KIND:ID, such as envpool:Pong-v5, or py:FILE:FACTORY
  kwargs: {}                        # Arguments for the simulator or the factory
  num_envs: 2                       # Envs on each rank
  num_workers: 0                    # Processes on each rank that step gym or envpool envs
  info_keys: []                     # Numbers in the simulator's info to store and log
rollout_steps: 8                    # Steps of each env per iteration
total_frames: 32                    # Over all ranks, rounded up to whole iterations
device: cpu                         # auto, cpu, cuda[:i], mps, npu[:i] or xpu[:i]
precision: float32                  # bfloat16 autocasts the networks
seed: 0                             # Every rank and env derives its own seed from it
fuse: auto                          # Trace and compile: true, false, or if it pays
run_dir: ppo_rules                  # Where to write or resume; null makes a folder in runs/
logger: null                        # Logs there too, besides the CSV
algo:
  name: ppo                         # The algorithm
  lr: 0.05                          # Adam's learning rate at the start
  lr_schedule: constant             # linear falls to 0, constant stays, adaptive follows target_kl
  target_kl: 0.01                   # The KL that the adaptive schedule aims at
  stop_kl: null                     # Skip the remaining epochs after one above this KL
  epochs: 1                         # Passes over each batch
  minibatches: 2                    # Updates per pass
  gamma: 0.99                       # The discount
  gae_lambda: 0.95                  # GAE's trade of bias against variance
  clip: 0.2                         # How far the probability ratio may leave 1
  value_clip: null                  # How far the value may move; null is no limit
  value_coef: 0.5                   # The weight of the critic's squared error
  entropy_coef: 0.0                 # The weight of the entropy bonus
  max_grad_norm: 0.5                # Clips the gradient's norm; null does not
  normalize_advantages: true        # Scale them to mean 0 and deviation 1 over all ranks
  normalize_rewards: true           # Divide by the deviation of the discounted return
model:
  hidden: [4]                       # Widths of the hidden layers
  activation: tanh                  # tanh, relu, elu or silu
  recurrent: null                   # A gru or lstm before the hidden layers
  recurrent_size: 64                # The width of its state
  shared_cnn: false                 # In PPO, the actor and the critic share each image's CNN
  actor_keys: null                  # What the actor sees; null is all but 'critic'
  critic_keys: null                 # What the critic sees; null is all
  normalize_observations: true      # Scale by the running mean and deviation
  log_std_init: 0.0                 # The first log deviation of continuous actions
  factory: null                     # FILE:FUNCTION that builds your own networks
checkpoint:
  every_frames: 250000              # Frames between checkpoints; 0 saves only at the end
  keep: 3                           # How many checkpoints to keep
eval:
  episodes: 2                       # Episodes of the deterministic policy at the end
  max_steps: 5                      # Cuts off an episode that has not ended by then
distributed:
  timeout: 300.0                    # Seconds that a rank waits for the others
  share_cards: false                # Let several ranks use one card; they then talk through gloo
  check_every: 10                   # Iterations between checks that all ranks' weights agree
ray:
  learners: 0                       # Ranks to start on Ray; 0 does without it
  helpers: 0                        # Actors, of one CPU each, that step a learner's envs
  address: null                     # The cluster to join; null starts one on this machine
  timeout: 30.0                     # Seconds to wait for room; null waits on
  max_restarts: 3                   # How often to resume after a learner, helper or node dies
  resources:
    cpu: 1.0                        # CPUs of each learner, apart from its helpers'
    gpu: null                       # Its share of a GPU; null follows device
    npu: null                       # Its share of an NPU; null follows device
