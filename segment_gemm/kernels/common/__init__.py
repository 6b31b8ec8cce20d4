"""Device functions, and the packing and sorting kernels, that several jobs share."""
