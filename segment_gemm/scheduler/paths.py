"""Which architecture paths a device has, and which one a `backend` argument selects."""

from dataclasses import dataclass, field

from .decisions import Decisions
from .formats import HALF, Format
from .tuning import H100, Tuning

BACKENDS = ("auto", "sm90", "sm80", "torch")


@dataclass(frozen=True)
class Device:
    """What the scheduler may know about a device. The defaults size the interpreter's launches."""

    name: str
    capability: int = 0
    sms: int = 3
    shared_memory: int = 227 * 1024  # bytes that one CTA may use
    gluon: bool = False
    cuda: bool = False
    interpreted: bool = False
    invariant: bool = False  # the rest of a batch must not change a row's bits
    tuning: Tuning = field(default=H100, repr=False)
    decisions: Decisions | None = field(default=None, repr=False, compare=False)  # of a tuned call

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def mma_reads_smem(self) -> bool:
        """Its tensor cores read shared memory. Older ones take their operands from registers."""
        return self.interpreted or 90 <= self.capability < 120

    @property
    def has_tensor_memory(self) -> bool:
        """Its tensor cores write a memory of their own, which FP8's scaling must then read back."""
        return 100 <= self.capability < 120

    @property
    def scan_width(self) -> int:
        """Segments that a CTA scans at a time. The interpreter scans in a Python loop."""
        return 8 if self.interpreted else 256


def usable_paths(device: Device) -> tuple[str, ...]:
    """The paths that run on `device`, fastest first."""
    if device.interpreted:
        return ("torch", "sm90", "sm80")
    if device.capability == 90:
        return ("sm90", "sm80", "torch")
    return ("sm80", "torch") if device.capability >= 80 else ("torch",)


def path_for(backend: str, device: Device, format: Format = HALF) -> str:
    """Resolve `backend`. A GPU gets the PyTorch reference only when it is asked for by name."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; it should be one of {BACKENDS}")
    paths = usable_paths(device)
    too_old = device.cuda and HALF.min_capability <= device.capability < format.min_capability
    if too_old and backend != "torch":
        raise ValueError(
            f"{format.name} needs compute capability {format.min_capability / 10} or higher, but "
            f"{device.name} has {device.capability / 10}; use fp16 or bf16 operands"
        )
    if backend in paths:
        return backend
    if backend == "auto" and (paths[0] != "torch" or device.name == "cpu"):
        return paths[0]
    needed = "9.0" if backend == "sm90" else "8.0 or higher"
    found = f" (compute capability {device.capability / 10})" if device.cuda else ""
    if backend == "auto":  # not every call takes a backend, so none is advised
        raise ValueError(
            f"the kernels need an NVIDIA GPU of compute capability {needed}, but the tensors are "
            f"on {device.name}{found}; move them to such a GPU, or to the CPU"
        )
    raise ValueError(
        f"backend {backend!r} needs an NVIDIA GPU of compute capability {needed}, but the tensors "
        f"are on {device.name}{found}; pass backend={paths[0]!r}"
    )
