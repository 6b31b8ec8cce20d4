"""The keys of quantisation settings that are not read, and why each may be left unread.

Any other key may change what the tensors mean, so it is refused.
"""

import re
from collections.abc import Collection
from typing import Any

from .hub import Config

_WITHOUT_EFFECT = {
    "which matrices are quantised, which their tensors say": """
        ignore ignored_layers ignored_modules exclude exclude_modules modules_to_not_convert
        modules_to_convert modules_in_block_to_quantize block_name_to_quantize lm_head
        module_name_preceding_first_block to_quant_block_names quant_block_list
        """,
    "what the tensors' names, dtypes and shapes say": """
        scale_dtype zp_dtype torch_dtype zero_point has_zero_point desc_act static_groups
        quantization_status global_compression_ratio weight_per_tensor scale_type pack_method
        """,
    "how to quantise activations, which the layer does by its own rule or not at all": """
        activation activation_scheme activation_scale_ub act_per_tensor input_activations
        output_activations attention_input_activations act_bits act_data_type act_dynamic
        act_group_size act_sym static_attention_dtype static_attention_granularity
        input_tensors output_tensors softmax_quant_spec
        """,
    "how the weights were calibrated": """
        dataset tokenizer pad_token_id batch_size model_seqlen seqlen nsamples damp_percent
        damp_auto_increment true_sequential act_group_aware mse cache_block_outputs observer
        observer_kwargs amp iters lr minmax_lr gradient_accumulate_steps low_gpu_mem_usage
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
        enable_alg_ext fallback foem gptaq hessian smooth smoother observer_cls round_method
        scale_calculation_mode enable_buffer_reuse max_input_numel quant_mode
        """,
    "which kernels another library should run": """
        backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
        fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
        target_device
        """,
    "where the checkpoint came from": """
        meta metadata producer provider quant_library version name description comment note notes
        author license date created_at quantized_by base_model model_name_or_path
        model_file_base_name
        """,
}
_UNREAD = {key for keys in _WITHOUT_EFFECT.values() for key in keys.split()}
_UNREAD_FORMS = re.compile(
    r"^(_|#|//|calib)|(^|_)kv_|(autoround|transformers|library|tool)_version$"
)
# These could change the arithmetic, and with these values they do not.
_ORDINARY: dict[str, tuple[Any, ...]] = {
    "data_type": ("int", "int_sym", "int_asym", "fp", "fp8", "fp8_sym"),
    "expert_dtype": ("fp8",),
    "pack_dtype": ("int32",),
    "packing_format": ("auto_round:auto_gptq", "auto_round:auto_awq"),
    "scale_fmt": ("float", "ue8m0"),
    "scale_format": ("e8m0", "float32"),
    "store_dtype": ("fp8",),
    "weight_format": ("real_quantized",),
    "weight_scale_semantics": ("multiplier",),
}


def refusal(key: str, value: Any, wanted: str) -> ValueError:
    return ValueError(
        f"the quantisation's {key} is {value!r:.80}, which segment_gemm cannot read; "
        f"it should be {wanted}"
    )


def check_keys(settings: Config, read: Collection[str]) -> None:
    """`read` are the keys that the caller reads. One that is null, false or empty is not set."""
    for key, value in settings.items():
        unset = value is False or value in (None, "", [], {})
        if unset or key in read or key in _UNREAD or _UNREAD_FORMS.search(key):
            continue
        if key not in _ORDINARY:
            raise ValueError(
                f"the quantisation's {key:.80} is {value!r:.80}, a setting that segment_gemm does "
                "not know and that may change the result; remove it if it does not"
            )
        if value not in _ORDINARY[key]:
            raise refusal(key, value, " or ".join(_ORDINARY[key]))
