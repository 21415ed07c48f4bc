"""Several agents: each group learns with a built-in algorithm, from its agents' own steps."""
