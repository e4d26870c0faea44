"""What PyTorch's autocast misses."""

import functools
import sys
from typing import Any

import torch


@functools.cache
def autocast_experts() -> None:
    """Makes the experts of transformers' mixtures follow autocast. Call it once they are built.

    Autocast has no rule for a grouped matmul, and transformers takes the weight's type for it, so
    the experts would run in FP32. The cast must come before the library chooses a kernel: when it
    is compiled, it takes the grouped one only for BF16.
    """
    library: Any = sys.modules.get("transformers.integrations.moe")
    if not hasattr(library, "_grouped_mm"):
        return
    multiply = library._grouped_mm

    def in_autocasts_type(rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
        device = weight.device.type
        if not torch.is_autocast_enabled(device):
            return multiply(rows, weight, offs=offs)
        narrow = torch.get_autocast_dtype(device)
        rows, weight = rows.to(narrow), weight.to(narrow)
        # The kernel takes only lines of whole 16-byte vectors.
        inputs, outputs = weight.shape[1:]
        if inputs % 8 or outputs % 8:
            rows = torch.nn.functional.pad(rows, (0, -inputs % 8))
            weight = torch.nn.functional.pad(weight, (0, -outputs % 8, 0, -inputs % 8))
        return multiply(rows, weight, offs=offs)[:, :outputs]

    library._grouped_mm = in_autocasts_type
