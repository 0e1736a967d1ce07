"""Nearest-neighbour indexes, rankings, the neighbour graph and patch matching."""
