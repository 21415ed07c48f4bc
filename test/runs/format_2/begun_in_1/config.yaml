env:
  name: 'gym:support.kept:Noise-v0'  # KIND:ID, such as envpool:Pong-v5, or py:FILE:NAME
  kwargs: {}                        # Arguments for the simulator or the factory
  num_envs: 2                       # Envs on each rank
  num_workers: 0                    # Processes on each rank that step gym or envpool envs
  info_keys: []                     # Entries of the simulator's info to log, or their shapes by name
  leave_out: []                     # Entries of the observation to drop, such as text
  random_first_lengths: false       # First episodes start part-way to their time limit
rollout_steps: 8                    # Steps of each env per iteration
total_frames: 48                    # Over all ranks, rounded up to whole iterations
device: cpu                         # auto, cpu, cuda[:i], mps, npu[:i] or xpu[:i]
precision: float32                  # tf32 speeds up a card's products; bfloat16 autocasts the networks
seed: 0                             # Every rank and env derives its own seed from it
fuse: auto                          # Trace and compile: true, false, auto (if it pays) or exact (never compile)
run_dir: begun_in_1                 # Where to write or resume; null makes a folder in runs/
init_from: null                     # A run or a checkpoint whose weights this run starts from
settings_from: null                 # rsl_rl takes what you do not set from an isaaclab: or mjlab: task's own config
logger: null                        # Logs there too, besides the CSV
version: 1                          # Of the built-in rules; a run keeps those that it began with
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
  adam_eps: 1.0e-05                 # What Adam adds to each gradient's scale
  separate_grad_norms: false        # Clip those of the actor and the critic apart
  normalize_advantages: true        # Scale them to mean 0 and deviation 1 over all ranks
  normalize_rewards: true           # Divide by the deviation of the discounted return
  normalize_values: false           # The critic learns targets of mean 0 and deviation 1
  symmetry:
    mirror: null                    # FILE:FUNCTION that mirrors observations and actions
    augment: true                   # Learn from the mirror image of each frame too
    loss_coef: 0.0                  # The weight of a loss on the policy's lack of symmetry
  rnd:
    weight: 0.0                     # Of the reward for novel observations; 0 is no curiosity
    final_weight: null              # What that weight moves to; null keeps it
    from_frames: 0                  # Where it starts to move
    until_frames: null              # Where it arrives; null is total_frames
    keys: null                      # What is to be novel; null is what the critic sees
    hidden: [64, 64]                # Widths of its two networks
    outputs: 16                     # The numbers that one predicts of the other
    lr: 0.001                       # Adam's learning rate for that one
    updates: 4                      # Its updates on each batch
model:
  hidden: [4]                       # Widths of the hidden layers
  critic_hidden: null               # Those of the critic; null is the same
  activation: tanh                  # tanh, relu, elu or silu
  init: orthogonal                  # First weights of the hidden and last layers; uniform is torch's default
  recurrent: null                   # A gru or lstm before the hidden layers
  recurrent_size: 64                # The width of its state
  shared_cnn: false                 # In PPO, the actor and the critic share each image's CNN
  actor_keys: null                  # What the actor sees; null is all but 'critic'
  critic_keys: null                 # What the critic sees; null is all
  normalize_observations: true      # Scale by the running mean and deviation
  image_layout: null                # hw, hwc, chw, thwc, tchw or flat, or those by name; null goes by the shape
  action_mask: null                 # The observation that rules choices out, if any
  scale_actions: false              # In PPO, actions from -1 to 1 are stretched to the bounds
  action_scale: 1.0                 # In PPO, multiplies continuous actions
  action_range: null                # Clips them to +/- this, or to [low, high]; sac and td3 span it
  state_dependent_std: false        # In PPO, the actor gives their deviation too
  std_type: log                     # PPO learns the deviation's log, or as a scalar the deviation itself
  log_std_init: 0.0                 # The first log deviation of continuous actions
  factory: null                     # FILE:FUNCTION that builds your own networks
checkpoint:
  every_frames: 250000              # Frames between checkpoints; 0 saves only at the end
  keep: 3                           # How many checkpoints to keep
eval:
  episodes: 2                       # Episodes of the deterministic policy
  max_steps: 5                      # Cuts off an episode that has not ended by then
  every_frames: 0                   # Frames between evaluations; 0 evaluates only at the end
  stop_return: null                 # Ends the run once such an evaluation reaches it
  video: false                      # Film an episode at each of them, into videos/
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
# Checksum of the lines above, to notice edits: 06bdae4c
