"""What an env keeps from step to step, and how that lies in two rows of numbers."""
