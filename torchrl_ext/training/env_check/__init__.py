"""What `torchrl-ext check-env` does. `checks.py` runs the checks in order."""
