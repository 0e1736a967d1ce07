"""The step, accumulation, checkpoints and the loop."""
