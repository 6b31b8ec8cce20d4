"""Whole tiny quantised checkpoints, each with Transformers' model of the weights that it states."""

import json
import re

import moe_models
import quantized_files as files
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support import DEVICE

# Wide enough for groups of 128, and the same for every family.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.09}
MATRIX = r"\.layers\..*(_proj\w*|\.w\d)\.weight"


class Model:
    """`packers` replaces the case's packer for the matrices whose names contain a key."""

    def __init__(self, folder, name, family="qwen3_moe", packers=(), **options):
        self.folder, self.case = folder, files.CASES[name]
        narrow = moe_models.FAMILIES[family]
        sizes = SIZES | {key: 128 for key in narrow if re.search("_size$|lora_rank", key)}
        moe_models.build(family, **sizes | options).save_pretrained(folder)
        self.config = json.loads((folder / "config.json").read_text())
        self.plain, self.tensors = load_file(folder / "model.safetensors"), {}
        for key, tensor in self.plain.items():
            self.tensors |= self._packed(key, tensor, dict(packers))
        self.twin = self._twin()
        self.config["quantization_config"] = self.case.settings

    def _packed(self, key, tensor, packers):
        """Its tensors in the file. `plain` gets the value that they stand for."""
        if self.case.settings["quant_method"] == "mxfp4":
            if tensor.ndim < 3:
                return {key: tensor}
            count, k, n = tensor.shape
            matrix, own = files.mxfp4(count * n, k)
            self.plain[key] = matrix.view(count, n, k).mT
            blocks, scales = own["weight_packed"], own["weight_scale"]
            return {
                f"{key}_blocks": blocks.view(count, n, -1, 16),
                f"{key}_scales": scales.view(count, n, -1),
            }
        usual = self.case.packer if re.search(MATRIX, key) else None
        if not (packer := next((own for part, own in packers.items() if part in key), usual)):
            return {key: tensor}
        self.plain[key], own = packer(*tensor.shape)
        return {key.removesuffix("weight") + end: value for end, value in own.items()}

    def _twin(self):
        config = tf.AutoConfig.from_pretrained(self.folder)
        kind, state = getattr(tf, config.architectures[0]), _copies(self.plain)
        options = {"config": config, "state_dict": state, "experts_implementation": "eager"}
        return kind.from_pretrained(None, **options).to(DEVICE)

    def save(self):
        tensors = _copies(self.tensors)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file(tensors, self.folder / "model.safetensors")
        return self.folder


def _copies(tensors):
    return {key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()}
