"""Native code for the host: ops become small C++ kernels, and a driver runs whole rollouts."""
