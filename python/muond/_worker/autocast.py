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
        # The kernel takes only lines of whole 16-byte vectors.
        if torch.is_autocast_enabled(device) and all(size % 8 == 0 for size in weight.shape[1:]):
            narrow = torch.get_autocast_dtype(device)
            rows, weight = rows.to(narrow), weight.to(narrow)
        return multiply(rows, weight, offs=offs)

    library._grouped_mm = in_autocasts_type
