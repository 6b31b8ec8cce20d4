"""Times the scheduler's options on the GPU that is present, for `segment-gemm tune`."""
