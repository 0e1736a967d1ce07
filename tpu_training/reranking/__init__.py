"""Re-ranking methods, which refine the cosine ranking."""
