"""Train a PyTorch model with a plan's buckets and streams, over `torch.distributed`.

`apply` and `Runtime` are public. The modules behind them may change.
"""

from itercast_schemas.errors import ItercastError

try:
    import torch.distributed
except ModuleNotFoundError as missing:
    if missing.name not in ("torch", "torch.distributed"):
        raise
    raise ItercastError(
        "itercast.runtime needs PyTorch. Install it with: python -m pip install torch"
    ) from missing
if not torch.distributed.is_available():
    raise ItercastError("itercast.runtime needs a build of PyTorch that has torch.distributed.")

from itercast.runtime.attachment import Runtime, apply

__all__ = ["Runtime", "apply"]
