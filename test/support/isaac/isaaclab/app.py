"""A stand-in for Isaac Lab's launcher. It notes how it was started."""

import sys

launches = []


class AppLauncher:
    def __init__(self, launcher_args):
        launches.append({**launcher_args, "argv": sys.argv[1:]})
        sys.argv.append("--/plugins/threads=1")
