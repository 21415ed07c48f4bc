"""One rank of a run that meets a fault."""

import errno
import itertools
import os
import signal
import sys

from support.launch import words
from support.runs import settings_for
from torchrl_ext.cli import main
from torchrl_ext.training.learner import Learner


def rank(folder, variables, total, kind, count):
    """The fault strikes at the `count`-th of its iterations and its writes to the disk together."""
    calls = itertools.count(1)

    def faulty(function, writes):
        def call(*arguments):
            if kind and (writes or kind != "ENOSPC") and next(calls) == count:
                print(f"strikes: {kind}", flush=True)
                if kind == "ENOSPC":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.kill(os.getpid(), getattr(signal, kind))
            return function(*arguments)

        return call

    os.chdir(folder)
    os.environ.update(variables)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.fsync, os.replace = faulty(os.fsync, True), faulty(os.replace, True)
    Learner.iterate = faulty(Learner.iterate, False)
    more = {"env.name": "py:support.runs:Toy", "run_dir": "run", "total_frames": total}
    more |= {"checkpoint.every_frames": 64, "eval.every_frames": 96, "distributed.timeout": 60}
    sys.exit(main(["train", "sac", *words(settings_for("sac", more))]))
