"""Naming individuals: candidates, the threshold for a new one, the gallery and balancing."""
