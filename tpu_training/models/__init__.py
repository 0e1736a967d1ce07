"""Backbones, pooling and objectives in `keras.ops` alone, and their specs, which need no Keras."""
