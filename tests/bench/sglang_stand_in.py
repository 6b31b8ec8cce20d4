"""In place of SGLang's `Engine`, for its benchmark. A step takes a millisecond, or two in stock."""

import json
import os
import time
from pathlib import Path

FAULT, IS_OURS = os.environ["FAULT"], os.environ["SEGMENT_GEMM_SGLANG"] == "1"


class Engine:
    def __init__(self, lora_paths=(), **options):
        if FAULT == "crash" and IS_OURS:
            os._exit(1)
        self.ranks = {
            name: json.loads(Path(lora_paths[name], "adapter_config.json").read_text())["r"]
            for name in lora_paths
        }
        if IS_OURS and FAULT != "off":
            print("segment_gemm took over: 4 linear layers", flush=True)

    def generate(self, input_ids, sampling_params, lora_path, return_logprob=False):
        assert {*(lora_path or ())} <= {None, *self.ranks}
        counts = [each["max_new_tokens"] - (FAULT == "short") for each in sampling_params]
        time.sleep(max(counts) * (0.001 if IS_OURS else 0.002))
        facts = (
            {"completion_tokens": n, "output_token_logprobs": [(-1.0, 5, None)] * n} for n in counts
        )
        return [{"meta_info": each} for each in facts]

    def shutdown(self):
        print("shut down", flush=True)
