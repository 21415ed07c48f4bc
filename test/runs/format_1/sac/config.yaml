env:
  name: 'torch:Pendulum'            # KIND:ID, such as envpool:Pong-v5, or py:FILE:FACTORY
  kwargs: {}                        # Arguments for the simulator or the factory
  num_envs: 5                       # Envs on each rank
  num_workers: 0                    # Processes on each rank that step gym or envpool envs
  info_keys: []                     # Numbers in the simulator's info to store and log
rollout_steps: 8                    # Steps of each env per iteration
total_frames: 80                    # Over all ranks, rounded up to whole iterations
device: cpu                         # auto, cpu, cuda[:i], mps, npu[:i] or xpu[:i]
precision: float32                  # bfloat16 autocasts the networks
seed: 0                             # Every rank and env derives its own seed from it
fuse: auto                          # Trace and compile: true, false, or if it pays
run_dir: sac                        # Where to write or resume; null makes a folder in runs/
logger: null                        # Logs there too, besides the CSV
algo:
  name: sac                         # The algorithm
  lr: 0.05                          # Adam's learning rate at the start
  lr_schedule: constant             # constant, or linear down to 0
  gamma: 0.99                       # The discount
  batch_size: 8                     # Frames in each rank's minibatch
  updates_per_frame: 0.1            # Updates for each frame that a rank collects
  random_frames: 40                 # Random actions and no updates until then, over all ranks
  buffer_frames: 200                # The size of each rank's replay buffer
  buffer_on_host: false             # Keep the buffer in host memory, not on the device
  tau: 0.005                        # How far the target networks move at a time
  max_grad_norm: null               # Clips the gradient's norm; null does not
  alpha_init: 1.0                   # The first weight of the entropy, which is then learnt
  target_entropy: null              # What it aims at; null is minus the action's size
model:
  hidden: [4]                       # Widths of the hidden layers
  activation: relu                  # tanh, relu, elu or silu
  recurrent: null                   # A gru or lstm before the hidden layers
  recurrent_size: 64                # The width of its state
  actor_keys: null                  # What the actor sees; null is all but 'critic'
  critic_keys: null                 # What the critic sees; null is all
  normalize_observations: false     # Scale by the running mean and deviation
  log_std_init: 0.0                 # The first log deviation of continuous actions
  factory: null                     # FILE:FUNCTION that builds your own networks
checkpoint:
  every_frames: 0                   # Frames between checkpoints; 0 saves only at the end
  keep: 3                           # How many checkpoints to keep
eval:
  episodes: 2                       # Episodes of the deterministic policy at the end
  max_steps: 20                     # Cuts off an episode that has not ended by then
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
