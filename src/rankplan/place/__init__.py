"""Which node, GPU, cores and NIC each rank gets."""
