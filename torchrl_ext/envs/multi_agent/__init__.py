"""Envs of several agents. Each is a batch of envs whose `Roster` says where an agent's data lie."""
