# Each axis has two links of 50 GB/s each way. Latency and launch overhead are assumed.
# Only slices of whole 4 x 4 x 4 cubes have wraparound links (jax-ml/scaling-book, tpus.md).
description: A 4 x 4 x 4 torus of TPU v4 chips; Google's bandwidths at full efficiency; not validated
accelerator: tpu-v4
scheduler: balanced  # XLA too spreads a collective over all axes.
launch_overhead: 5 us
dimensions:
  - {name: x, topology: ring, size: 4, wraps_at: 4, bandwidth: 100 GB/s, latency: 1 us}
  - {name: y, topology: ring, size: 4, wraps_at: 4, bandwidth: 100 GB/s, latency: 1 us}
  - {name: z, topology: ring, size: 4, wraps_at: 4, bandwidth: 100 GB/s, latency: 1 us}
