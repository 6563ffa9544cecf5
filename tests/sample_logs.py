"""Logs in the layout of nccl-tests, with times from a ring's closed form."""

SIZES_BYTES = [2**power for power in range(22, 32)]


def ring_time_us(size_bytes, ranks, gb_per_s, step_us):
    return 2 * (ranks - 1) * (size_bytes / ranks / gb_per_s / 1e3 + step_us)


def all_reduce_log(ranks=4, gb_per_s=80, step_us=10, *, old=False, devices=True, prefix=""):
    lines = ["# nThread 1 nGpus 1 minBytes 4194304 maxBytes 2147483648 step: 2(factor)", "#"]
    lines += (
        f"#  Rank {rank:2} Group  0 Pid 7{rank} on node{rank // 4} device {rank % 4} [0x07] GPU"
        for rank in range(ranks * devices)
    )
    lines.append("#                     out-of-place                       in-place")
    for size in SIZES_BYTES:
        time_us = ring_time_us(size, ranks, gb_per_s, step_us)
        algorithm = size / time_us / 1e3
        root, wrong = ("", "1e-07") if old else ("-1", "0")
        half = f"{time_us:.1f} {algorithm:.2f} {algorithm * 2 * (ranks - 1) / ranks:.2f} {wrong}"
        lines.append(f"{size:12} {size // 4:12}  float  sum  {root}  {half}  {half}")
    lines.append("# Out of bounds values : 0 OK")
    return "".join(f"{prefix}{line}\n" for line in lines)
