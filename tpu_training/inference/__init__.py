"""Turning images into vectors with a trained model."""
