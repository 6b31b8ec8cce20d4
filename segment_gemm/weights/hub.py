"""A model's configuration, and the language model within it."""

import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]

LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
# Keys that may lead to the MoE layers of a model. Vision and audio settings are left unread.
NESTED = re.compile("text|llm|vlm|language|thinker|talker|decoder|ffn|moe")


def language_model(config: Config) -> Config:
    """The settings of a multimodal model's language model, or else the model's own."""
    for key in LANGUAGE_MODELS:
        if isinstance(inner := config.get(key), dict):
            return language_model({"model_type": config.get("model_type")} | inner)
    return config


def sections(config: Config) -> Iterator[Config]:
    """The configuration, then those of the language models inside it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and NESTED.search(key):
            yield from sections(value)
