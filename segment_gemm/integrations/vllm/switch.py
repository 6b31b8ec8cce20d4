"""The variable that turns the plug-in on, and its parts."""

SWITCH = "SEGMENT_GEMM_VLLM"
PARTS = ("lora", "lora4", "moe", "moe4")
