"""The facts of GPUs by name, and the tuning that follows from a GPU's facts."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from .paths import Device
from .tuning import BY_SMS, DEQUANTIZING, FAST_MEMORY, H100, MIB, Tuning

# The shared memory that one CTA may use, by compute capability.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


class Card(NamedTuple):
    """As its maker states it, for the part with the most memory."""

    names: str
    capability: int
    sms: int
    tflops: float  # dense, in 16 bits with sums in fp32
    memory_gb_per_s: float
    l2_mib: float


_TUNED_ON = Card("H100, H800", 90, 132, 989, 3352, 50)  # the SXM part
# The first of each compute capability stands for the others.
CARDS = (
    Card("A100, A800", 80, 108, 312, 2039, 40),
    Card("A100 PCIe, A800 PCIe", 80, 108, 312, 1935, 40),
    Card("A10", 86, 72, 125, 600, 6),
    Card("A10G", 86, 80, 70, 600, 6),
    Card("A40", 86, 84, 150, 696, 6),
    Card("RTX A6000", 86, 84, 155, 768, 6),
    Card("RTX 3090", 86, 82, 71, 936, 6),
    Card("L40S", 89, 142, 362, 864, 96),
    Card("RTX 6000 Ada", 89, 142, 364, 960, 96),
    Card("L40", 89, 142, 181, 864, 96),
    Card("L20", 89, 92, 119, 864, 96),
    Card("L4", 89, 58, 121, 300, 48),
    Card("RTX 4090", 89, 128, 165, 1008, 72),
    _TUNED_ON,
    Card("H100 PCIe, H800 PCIe", 90, 114, 756, 2039, 50),
    Card("H100 NVL", 90, 132, 835, 3938, 60),
    Card("H200", 90, 132, 989, 4814, 60),
    Card("H200 NVL", 90, 132, 835, 4814, 60),
    Card("GH200", 90, 132, 989, 4023, 60),
    Card("H20", 90, 78, 148, 4023, 60),
    Card("B200", 100, 148, 2250, 7700, 126),
    Card("GB200", 100, 152, 2500, 8000, 126),
    Card("B300", 103, 148, 2250, 7700, 126),
    Card("GB300", 103, 152, 2500, 8000, 126),
    Card("RTX 5090", 120, 170, 210, 1792, 96),
    Card("RTX PRO 6000", 120, 188, 504, 1792, 128),
)


def key_of(name: str) -> str:
    """Without the words that cards report about their maker, packaging and memory."""
    words = r"nvidia|geforce|sxm\d?|hbm\de?|\b(\d+gb?|3e|ac)\b|generation|blackwell.*|[\s-]"
    return re.sub(words, "", name.lower().replace("_", " "))


def _tuning(card: Card) -> Tuning:
    """An H100's, with its rates and sizes in proportion. L2's limits are too rough to follow
    anything finer than a power of two."""
    memory = round(card.memory_gb_per_s / _TUNED_ON.memory_gb_per_s, 2)
    cache = 2 ** round(math.log2(card.l2_mib / _TUNED_ON.l2_mib))
    return replace(
        H100,
        flops_per_us=H100.flops_per_us * (card.tflops / _TUNED_ON.tflops),
        memory_bytes_per_us=H100.memory_bytes_per_us * memory,
        # An H200's faster memory does not make up for a second pass where an H100 folds.
        expand_bytes_per_us=H100.expand_bytes_per_us * min(memory, 1),
        # A CTA that starts a tile has no loads in flight, which costs more on a faster memory.
        persistent_waves=H100.persistent_waves / max(memory, 1) ** 2,
        prefetch_between_kernels=math.ceil(H100.prefetch_between_kernels * memory / MIB) * MIB,
        prefetch_during_sort=math.ceil(H100.prefetch_during_sort * memory / MIB) * MIB,
        l2_resident_bytes=int(H100.l2_resident_bytes * cache),
        discard_bytes=int(H100.discard_bytes * cache),
        **{name: getattr(H100, name) * card.sms // _TUNED_ON.sms for name in BY_SMS},
        **DEQUANTIZING if memory * _TUNED_ON.sms >= FAST_MEMORY * card.sms else {},
    )


def _device(name: str, card: Card) -> Device:
    own = Device(name, card.capability, card.sms, 1024 * _SHARED_KIB[card.capability], cuda=True)
    return replace(own, gluon=card.capability == 90, tuning=_tuning(card))


KNOWN = tuple(_device(name, card) for card in CARDS for name in card.names.split(", "))
_BY_KEY = {key_of(name): card for card in CARDS for name in card.names.split(", ")}


def tuning_for(name: str, capability: int, sms: int, gb_per_s: float, l2_mib: float) -> Tuning:
    """For a GPU that is present. It reports all but its arithmetic, which is taken SM for SM from
    the card of its name, or else of the nearest capability. So is anything that it reports as 0."""
    nearest = min(CARDS, key=lambda card: abs(card.capability - capability))
    like = _BY_KEY.get(key_of(name.partition(" MIG")[0]), nearest)
    memory = gb_per_s or like.memory_gb_per_s, l2_mib or like.l2_mib
    return _tuning(Card(name, capability, sms, like.tflops * sms / like.sms, *memory))


def has_run_tests(name: str) -> bool:
    """Whether the project's tests have ever run on a card of this name."""
    return key_of(name) in ("h100", "h200")


def named(name: str) -> Device:
    """By a short name, by the one that the card reports, or by a capability such as "sm_89"."""
    if not isinstance(name, str):
        raise TypeError(f"gpu is a {type(name).__name__}; it should be a name, such as 'H100'")
    for gpu in KNOWN:
        if re.fullmatch(f"{key_of(gpu.name)}|sm{gpu.capability}[af]?", key_of(name)):
            return gpu
    names = ", ".join([*(gpu.name for gpu in KNOWN), *(f"sm_{each}" for each in _SHARED_KIB)])
    raise ValueError(f"gpu is {name!r}; it should be one of {names}")
