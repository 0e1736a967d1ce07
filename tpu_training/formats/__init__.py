"""Runs, embeddings, submissions and pipelines on disk, with their format versions."""
