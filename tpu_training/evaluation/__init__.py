"""Metrics and protocols: the only place where a score is worked out."""
