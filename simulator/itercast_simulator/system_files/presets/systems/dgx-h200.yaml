description: Nodes of 8 H200s, on the network of dgx-h100 with its fitted figures; not validated
base: dgx-h100
accelerator: h200-sxm
