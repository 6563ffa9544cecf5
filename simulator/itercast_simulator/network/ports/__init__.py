"""The network in which every rank has a private port on each dimension."""
