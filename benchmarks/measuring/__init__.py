"""What the commands share to time work and to report on it.

A command confines itself to some cores before torch starts its threads. So `cores`, `processes`,
`rounds`, `results` and `chart` do not import torch when they are imported.
"""
