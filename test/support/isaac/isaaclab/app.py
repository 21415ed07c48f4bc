"""A stand-in for Isaac Lab's launch. Like the real Kit, its Kit ends the process when closed."""

import atexit
import os
import sys
from contextlib import contextmanager

launches = []
kit = []  # What it was started with, once it runs.


def close_kit():
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(int(getattr(sys, "last_exc", None) is not None))


@contextmanager
def launch_simulation(cfg, launcher_args=None):
    launches.append(arguments := dict(launcher_args or {}))
    wanted = arguments.get("require_kit") or arguments.get("visualizer") == "kit"
    if cfg.sim.physics == "physx":
        cfg.sim.physics = "isaacsim_physx" if wanted else "ovphysx"
    starts = (wanted or cfg.sim.physics == "isaacsim_physx") and not kit
    if starts:
        if "STAND_IN_ISAAC_SIM" not in os.environ:
            raise SystemExit(1)
        kit.append({**arguments, "argv": sys.argv[1:]})
        sys.argv = [*sys.argv, "--/plugins/threads=1"]
        atexit.register(close_kit)
    try:
        yield cfg.sim.physics
    finally:
        if starts:
            close_kit()
