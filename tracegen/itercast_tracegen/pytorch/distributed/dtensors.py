"""What the exporter needs to know about a DTensor, and how it reaches the local part."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from itercast_tracegen.pytorch.tensors import map_tensors, operands


def partial_over(gradient: Tensor) -> tuple[int, ...]:
    """The ranks over which it is still to be summed; none if it is complete."""
    if not isinstance(gradient, DTensor) or not any(p.is_partial() for p in gradient.placements):
        return ()
    mesh = gradient.device_mesh
    places = zip(gradient.placements, mesh.get_coordinate() or (), strict=True)
    index = tuple(slice(None) if placement.is_partial() else at for placement, at in places)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def is_uneven(tensor: Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return False
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    cuts = zip(dims, tensor.device_mesh.shape, strict=True)
    return any(dim is not None and tensor.shape[dim] % ranks for dim, ranks in cuts)


def on_local_parts(
    kernel: Callable[..., Any], whole_dims: Callable[..., int], shared: int
) -> Callable[..., Any]:
    """Lets one of our fused kernels take DTensors, as the GPU's own does.

    The first `shared` operands are spread alike, and the result with them. Their last
    `whole_dims(*args)` dimensions, and all other operands, are gathered first where they are cut.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        first = args[0]
        if not isinstance(first, DTensor):
            return kernel(*args, **kwargs)
        free = first.dim() - whole_dims(*args)
        kept = [
            p if type(p) is Shard and p.dim % first.dim() < free else Replicate()
            for p in first.placements
        ]
        # An operand that every rank uses for its own rows gets a partial gradient.
        summed = [Partial() if p.is_shard() else p for p in kept]
        leading = {id(tensor) for tensor in operands(args[:shared])}

        def local(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            if id(tensor) in leading:
                return _placed(tensor, kept).to_local()
            spread = [
                p if tensor.dim() == first.dim() and _is_cut_alike(tensor, first, p) else None
                for p in kept
            ]
            placed = _placed(tensor, [p or Replicate() for p in spread])
            gradient = [p or other for p, other in zip(spread, summed, strict=True)]
            return placed.to_local(grad_placements=gradient)

        local_args, local_kwargs = map_tensors((args, kwargs), local)
        result = kernel(*local_args, **local_kwargs)
        return DTensor.from_local(result, first.device_mesh, kept)

    return run


def _placed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """Redistributing to the same placements would add a sum of partial gradients."""
    return (
        tensor if tensor.placements == tuple(placements) else tensor.redistribute(None, placements)
    )


def _is_cut_alike(tensor: Tensor, first: Tensor, placement: Placement) -> bool:
    return (
        isinstance(placement, Shard) and tensor.shape[placement.dim] == first.shape[placement.dim]
    )
