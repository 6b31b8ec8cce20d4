"""The Gluon kernel for FP8 or 4-bit weights, when large tiles would be too few to fill the GPU.

A CTA computes one tile over one split of K, and leaves room on its SM for a CTA of LoRA's shrink.
One warp loads the weights and the rows by TMA, and another the scales with cp.async. One or two
consumer warpgroups share the tile's columns. The weights take wgmma's 64-row side, so a tile can
have few rows of x. Those are one or two boxes, as in `lora.concurrent`.
"""
