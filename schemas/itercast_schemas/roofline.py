"""The roofline (Williams et al., 2009), by which kernels are timed and pipelines balanced."""


def roofline_s(flops: float, flops_per_s: float, moved_bytes: float, bytes_per_s: float) -> float:
    """Arithmetic and memory traffic overlap, so the slower of the two sets the time."""
    return max(flops / flops_per_s, moved_bytes / bytes_per_s)
