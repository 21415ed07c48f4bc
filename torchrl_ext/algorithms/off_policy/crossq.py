"""CrossQ (Bhatt et al., 2024)."""

from torchrl_ext.algorithms.off_policy.sac import SAC


class CrossQ(SAC):
    pass
