"""Clustering images by individual, without labels."""
