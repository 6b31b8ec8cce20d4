"""The variable that turns the plug-in on, and its parts."""

SWITCH = "SEGMENT_GEMM_SGLANG"
PARTS = ("lora", "lora4", "moe", "moe4")  # as for vLLM, though no layer here is a 4-bit part's
