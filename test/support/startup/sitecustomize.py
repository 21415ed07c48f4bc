"""Python runs this in each process that a test starts, as conftest.py puts it on the path."""

import gc

# A full collection visits the 400,000 objects of torch, and importing it sets off several. They
# would take a tenth of the tests' time. The young generations are collected as often as ever.
gc.set_threshold(*gc.get_threshold()[:2], 300)
