"""Keras, loaded without the messages that its backend prints at start-up. Modules import it from here."""

from tpu_training.engines.host import import_quietly

import_quietly("keras")

import keras  # noqa: E402
from keras import ops  # noqa: E402

__all__ = ["keras", "ops"]
