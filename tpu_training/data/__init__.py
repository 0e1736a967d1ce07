"""Splits, the order of an epoch, crop mixing, augmentation and batching."""
