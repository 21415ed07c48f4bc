"""SAC, TD3 and DQN, and their replay buffer."""
