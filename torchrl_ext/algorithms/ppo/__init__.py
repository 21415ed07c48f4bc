"""PPO, the methods that extend it, and distillation."""
