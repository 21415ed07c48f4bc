"""The back end for accelerators: torch's Inductor fuses a run of ops into a few kernels.

`graph` turns the ops back into a function of tensors, and `backend` has Inductor compile that.
"""
