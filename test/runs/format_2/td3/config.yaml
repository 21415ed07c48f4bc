env:
  name: 'torch:Pendulum'            # KIND:ID, such as envpool:Pong-v5, or py:FILE:NAME
  kwargs: {}                        # Arguments for the simulator or the factory
  num_envs: 2                       # Envs on each rank
  num_workers: 0                    # Processes on each rank that step gym or envpool envs
  info_keys: []                     # Entries of the simulator's info to log, or their shapes by name
  leave_out: []                     # Entries of the observation to drop, such as text
  random_first_lengths: true        # First episodes start part-way to their time limit
rollout_steps: 8                    # Steps of each env per iteration
total_frames: 32                    # Over all ranks, rounded up to whole iterations
device: cpu                         # auto, cpu, cuda[:i], mps, npu[:i] or xpu[:i]
precision: float32                  # tf32 speeds up a card's products; bfloat16 autocasts the networks
seed: 0                             # Every rank and env derives its own seed from it
fuse: exact                         # Trace and compile: true, false, auto (if it pays) or exact (never compile)
run_dir: td3                        # Where to write or resume; null makes a folder in runs/
init_from: null                     # A run or a checkpoint whose weights this run starts from
settings_from: null                 # rsl_rl takes what you do not set from an isaaclab: or mjlab: task's own config
logger: null                        # Logs there too, besides the CSV
version: 2                          # Of the built-in rules; a run keeps those that it began with
algo:
  name: td3                         # The algorithm
  lr: 0.0003                        # Adam's learning rate at the start
  lr_schedule: constant             # constant, or linear down to 0
  gamma: 0.99                       # The discount
  n_step: 3                         # Rewards that a target sums before it bootstraps
  batch_size: 8                     # Frames in each rank's minibatch
  updates_per_frame: 0.125          # Updates for each frame that a rank collects
  random_frames: 16                 # Random actions and no updates until then, over all ranks
  buffer_frames: 500                # The size of each rank's replay buffer
  buffer_on_host: false             # Keep the buffer in host memory, not on the device
  tau: 0.005                        # How far the target networks move at a time
  max_grad_norm: null               # Clips the gradient's norm; null does not
  atoms: 11                         # The critics give a distribution over so many returns
  value_range: [-100.0, 0.0]        # The [lowest, highest] of those returns
  policy_delay: 2                   # Updates of the critics for each of the actor
  exploration_noise: 0.1            # On actions, whose range counts as -1 to 1
  target_noise: 0.2                 # On the target's actions
  target_noise_clip: 0.5            # The limit of that noise
model:
  hidden: [4]                       # Widths of the hidden layers
  critic_hidden: [6]                # Those of the critic; null is the same
  activation: relu                  # tanh, relu, elu or silu
  recurrent: null                   # A gru or lstm before the hidden layers
  recurrent_size: 64                # The width of its state
  shared_cnn: false                 # In PPO, the actor and the critic share each image's CNN
  actor_keys: null                  # What the actor sees; null is all but 'critic'
  critic_keys: null                 # What the critic sees; null is all
  normalize_observations: false     # Scale by the running mean and deviation
  image_layout: null                # hw, hwc, chw, thwc, tchw or flat, or those by name; null goes by the shape
  action_mask: action_mask          # The observation that rules choices out, if any
  scale_actions: true               # In PPO, actions from -1 to 1 are stretched to the bounds
  action_scale: 1.0                 # In PPO, multiplies continuous actions
  action_range: [-1.0, 1.5]         # Clips them to +/- this, or to [low, high]; sac and td3 span it
  state_dependent_std: false        # In PPO, the actor gives their deviation too
  log_std_init: 0.0                 # The first log deviation of continuous actions
  factory: null                     # FILE:FUNCTION that builds your own networks
checkpoint:
  every_frames: 250000              # Frames between checkpoints; 0 saves only at the end
  keep: 3                           # How many checkpoints to keep
eval:
  episodes: 2                       # Episodes of the deterministic policy
  max_steps: 5                      # Cuts off an episode that has not ended by then
  every_frames: 32                  # Frames between evaluations; 0 evaluates only at the end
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
# Checksum of the lines above, to notice edits: aebac520
