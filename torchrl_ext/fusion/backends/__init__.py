"""Back ends turn ops into kernels. `base.py` is all that the other stages know of them."""
