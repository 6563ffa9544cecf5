# Bandwidths are NVIDIA's published ones. The other figures are fitted by tools/fit_presets.py.
# See docs/accuracy.md.
description: Nodes of 8 H100s on NVSwitch, with 400 Gb/s of InfiniBand for each GPU; fitted, and validated on collectives of up to 80 ranks
accelerator: h100-sxm
scheduler: nccl
launch_overhead: 5.11 us
dimensions:
  - name: nvlink
    topology: switch
    algorithm: ring
    size: 8
    bandwidth: 450 GB/s
    efficiency: 0.84
    latency: 7.16 us
    small_latency: 0.819 us
    copy_out: 0.603
    in_switch_reduction: true
    in_switch_efficiency: 0.788
  - name: ib
    topology: switch
    size: 16
    bandwidth: 400 Gb/s
    efficiency: 0.982
    latency: 10.4 us
