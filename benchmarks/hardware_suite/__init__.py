"""The parts of hardware.py.

Its own process uses only `jobs` and `report`, which need neither torch nor torchrl_ext. So it can
report on a machine where those fail to import, and run from a checkout that is not installed.
"""
