"""Algorithms of the user's. See docs/algorithms.md.

algorithm.py  the class that they derive from
trainer.py    runs one as the trainer runs a built-in one; `extended.py`, beside a built-in one
driver.py     what both do for it: set it up, fuse its update, keep the ranks equal
frames.py     the agent's networks on TensorDicts of frames; `policy.py` collects those
fitting.py    picks the loop for each call of `fit`
loops.py      a function of the user's on minibatch after minibatch, fused; `functions.py` holds it
wrappers.py   what is fused around the user's functions
buffer.py     the replay buffer, as the user sees it
weights.py    the device of its networks, and its Adam; `precision.py`, their precision
state.py      its attributes in a checkpoint
metrics.py    what it logs
"""
