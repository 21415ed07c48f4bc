"""Gymnasium's single and vector envs."""
