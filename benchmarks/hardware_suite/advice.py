"""A script that prints, as JSON, the advice on known traps of this machine's set-up.

Its input is JSON too: the error that torchrl_ext started with, or null.
"""

import json
import sys

from torchrl_ext.devices import traps

if __name__ == "__main__":
    message = json.load(sys.stdin)
    error = None if message is None else RuntimeError(message)
    print(json.dumps(list(traps.explain(error))))
