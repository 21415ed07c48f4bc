"""One rank of a run that meets a fault: `soaked.py TOTAL_FRAMES KIND COUNT`.

The fault strikes at the COUNT-th of its iterations and of its writes to the disk together.
"""

import errno
import itertools
import os
import signal
import sys

from support.launch import words
from support.runs import settings_for
from torchrl_ext.cli import main
from torchrl_ext.training.learner import Learner

total, kind, count = sys.argv[1:]
calls = itertools.count(1)


def faulty(function, writes):
    def call(*arguments):
        if kind != "none" and (writes or kind != "ENOSPC") and next(calls) == int(count):
            print(f"strikes: {kind}", flush=True)
            if kind == "ENOSPC":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), getattr(signal, kind))
        return function(*arguments)

    return call


os.fsync, os.replace = faulty(os.fsync, True), faulty(os.replace, True)
Learner.iterate = faulty(Learner.iterate, False)
more = {"env.name": "py:support.runs:Toy", "run_dir": "run", "total_frames": total}
more |= {"checkpoint.every_frames": 64, "eval.every_frames": 96, "distributed.timeout": 60}
sys.exit(main(["train", "sac", *words(settings_for("sac", more))]))
