"""The quantiser that keeps packed weights out of Transformers' loading, and then reads them."""

from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from segment_gemm.moe import hf_experts
from segment_gemm.moe.loading.reader import MIN_READ, READS
from segment_gemm.weights.files import OpenFiles
from segment_gemm.weights.fp8 import Fp8Weights

from .checkpoint import Checkpoint, PackedMatrix
from .linear import PackedLinear


class PackedConfig(QuantizationConfigMixin):
    """Carries the checkpoint to the quantiser, and then stays in the model's config."""

    def __init__(self, checkpoint: Checkpoint, fp8_rows: bool) -> None:
        vars(self).update(quant_method=hf_experts.BACKEND, checkpoint=checkpoint, fp8_rows=fp8_rows)


@register_quantizer(hf_experts.BACKEND)
class Quantizer(HfQuantizer):
    is_compileable, is_trainable = True, False

    def __init__(self, quantization_config: PackedConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._checkpoint: Checkpoint = vars(quantization_config).pop("checkpoint")

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map puts the model on {sorted(places)}, and packed weights cannot be "
                "offloaded; it should fit on the GPUs"
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """A buffer of the packed size takes the weights' place, so that `device_map` counts it."""
        fp8_rows, honoured = vars(self.quantization_config)["fp8_rows"], False
        for path, packed in self._checkpoint.packed.items():
            module, weights = model.get_submodule(path), packed.allocate(torch.device("meta"))
            if is_linear := isinstance(packed, PackedMatrix):
                module.__class__ = PackedLinear
            for name in ["weight"] if is_linear else (hf_experts.up_name(module), hf_experts.DOWN):
                # No parameter, so it is not loaded; but the model's initialisation can draw it.
                setattr(module, name, module._parameters.pop(name).data)
            mxfp4 = not is_linear and all(each.encoding == "mxfp4" for each in weights)
            module.keeps_rows = not (fp8_rows and (mxfp4 or isinstance(weights[0], Fp8Weights)))
            honoured = honoured or not module.keeps_rows
            size = sum(buffer.nbytes for each in weights for buffer in each.buffers())
            room = torch.empty(size, dtype=torch.uint8, device="meta")
            module.register_buffer("room", room, persistent=False)
        if fp8_rows and not honoured:
            raise ValueError("row_dtype is for FP8 weights and MXFP4 experts, and there are none")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        checkpoint = vars(self).pop("_checkpoint")
        modules = [model.get_submodule(path) for path in checkpoint.packed]
        source = OpenFiles(max(sum(module.room.nbytes for module in modules) // READS, MIN_READ))
        devices, steps = [module._buffers.pop("room").device for module in modules], []
        torch.cuda.empty_cache()
        for module, packed, device in zip(
            modules, checkpoint.packed.values(), devices, strict=True
        ):
            weights = packed.allocate(device)
            if isinstance(module, PackedLinear):
                del module.weight
                module.packed = weights[0]
            else:
                hf_experts.hold(module, weights)
            steps += packed.fills(source, weights)
        with torch.no_grad(), source:
            for step in logging.tqdm(steps, desc="Packing weights"):
                step()
        for path, stored in checkpoint.dequantized.items():
            model.get_submodule(path).dequantized_from = stored
