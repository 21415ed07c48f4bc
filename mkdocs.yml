site_name: torchrl_ext
docs_dir: build/pages  # `make docs` fills it.
site_dir: build/site
use_directory_urls: false  # So that the site opens from disk.
theme: {font: false, features: [navigation.sections, content.code.copy]}
markdown_extensions: [pymdownx.superfences, tables]
nav:
  - Home: README.md
  - Terms: docs/terms.md
  - Walk-throughs:
      - docs/speed-up-a-script.md
      - docs/train-your-env.md
      - docs/scale-up.md
  - Coming from:
      - TorchRL: docs/from-torchrl.md
      - RSL-RL: docs/from-rsl-rl.md
      - Stable-Baselines3: docs/from-sb3.md
  - Your own script:
      - docs/collector.md
      - docs/fuse.md
      - docs/not-fast.md
      - sota-implementations/README.md
  - The trainer:
      - docs/training.md
      - docs/workflow.md
      - docs/off-policy.md
      - docs/replay.md
      - docs/demonstrations.md
      - docs/multi-agent.md
      - docs/algorithms.md
      - docs/methods.md
      - docs/runs.md
  - Envs:
      - docs/envs.md
      - docs/compile.md
      - docs/mujoco.md
      - docs/fusion.md
  - Hardware:
      - docs/devices.md
      - docs/distributed.md
      - docs/ray.md
  - Reference:
      - docs/api.md
      - docs/config.md
      - docs/speed.md
      - docs/returns.md
      - docs/architecture.md
      - docs/state.md
      - docs/split.md
      - CHANGELOG.md
