"""The warp-specialised Gluon kernel for 4-bit weights.

It is persistent, with one CTA on each SM. A tile is 256 rows of a weight by some rows of x. Four
producer warps load the packed words by TMA, and the rows and the scales with cp.async. Each of two
consumers dequantises two blocks of 64 weight rows in registers, while the other's products run. In
a gated layout those are a block of the gate and its partner.

The rows of x are wgmma's N. So a segment's last tile can be a half or a quarter as wide. For
MXFP4 weights they may be FP8, with a scale each. Those are quantised into sorted order, so TMA
loads them, and the consumers need no fence.
"""
