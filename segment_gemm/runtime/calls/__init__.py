"""The arguments of each operator, declared once.

`ops.Op` derives the operator's torch schema from a record's fields, and from those of any record
that is nested in it. The check and the reference get a record of tensors, and the launcher gets the
same record of `Operand`s. The first field is the output, which the operator writes.
"""

from .common import Call as Call
from .common import Weights as Weights
from .gemm import ContiguousGemm as ContiguousGemm
from .gemm import GroupedGemm as GroupedGemm
from .gemm import MaskedGemm as MaskedGemm
from .gemm import PadSegments as PadSegments
from .gemm import QuantizeFp8 as QuantizeFp8
from .gemm import RaggedK as RaggedK
from .gemm import SegmentGemm as SegmentGemm
from .lora import LinearAdapters as LinearAdapters
from .lora import LoraAddDelta as LoraAddDelta
from .lora import LoraExpand as LoraExpand
from .lora import LoraLinear as LoraLinear
from .lora import LoraPlan as LoraPlan
from .lora import LoraShrink as LoraShrink
from .lora import TokenSlots as TokenSlots
from .moe import Adapters as Adapters
from .moe import FusedExperts as FusedExperts
from .moe import Gate as Gate
from .moe import Project as Project
from .moe import Route as Route
