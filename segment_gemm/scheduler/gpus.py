"""The facts of GPUs by name, for answers about one that is not present."""

import re

from .paths import Device

# The shared memory that one CTA may use, by compute capability.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def _gpu(name: str, capability: int, sms: int) -> Device:
    shared_memory = 1024 * _SHARED_KIB[capability]
    return Device(name, capability, sms, shared_memory, gluon=capability == 90, cuda=True)


KNOWN = (
    _gpu("A100", 80, sms=108),
    _gpu("A10", 86, sms=72),
    _gpu("A10G", 86, sms=80),
    _gpu("A40", 86, sms=84),
    _gpu("RTX 3090", 86, sms=82),
    _gpu("L4", 89, sms=58),
    _gpu("L40", 89, sms=142),
    _gpu("L40S", 89, sms=142),
    _gpu("RTX 4090", 89, sms=128),
    _gpu("H100", 90, sms=132),  # the SXM part
    _gpu("H100 PCIe", 90, sms=114),
    _gpu("H200", 90, sms=132),
    _gpu("H20", 90, sms=78),
    _gpu("B200", 100, sms=148),
    _gpu("RTX 5090", 120, sms=170),
    _gpu("RTX PRO 6000", 120, sms=188),
)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\s_-]", "", name.lower())


def named(name: str) -> Device:
    """Case, spaces, hyphens and the words NVIDIA and GeForce do not matter."""
    if not isinstance(name, str):
        raise TypeError(f"gpu is a {type(name).__name__}; it should be a name, such as 'H100'")
    for gpu in KNOWN:
        if _key(gpu.name) == _key(name):
            return gpu
    raise ValueError(f"gpu is {name!r}; it should be one of {', '.join(g.name for g in KNOWN)}")
