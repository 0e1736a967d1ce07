"""A model in formats that need nothing of this package. They are all made from one TensorFlow graph."""

import os
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from tfrecords_tools.common.errors import InputError
from tpu_training.engines import host
from tpu_training.inference.portable_resizing import resize_batch
from tpu_training.inference.serving import save_serving_model
from tpu_training.models.networks import compute_normalized_embeddings
from tpu_training.models.preprocessing import Preprocessing

ONNX_OPSET, ANY_IMAGE_SHAPE = 17, (None, None, 3)

EmbedFunction = Callable[[tf.Tensor], tf.Tensor]
"""From pixels in 0–255 to a row of outputs for each image."""


def write_model(kind: str, network: keras.Model, frame: Preprocessing, path: str) -> None:
    def embed(pixels: tf.Tensor) -> tf.Tensor:
        return compute_normalized_embeddings(lambda views: network(views, training=False), pixels, frame)

    def embed_any_size(pixels: tf.Tensor) -> tf.Tensor:
        return embed(resize_batch(pixels, frame))

    if kind == "keras":
        network.save(path)
    elif kind == "saved-model":
        save_serving_model(network, frame, path)
    elif kind == "onnx":
        _write_onnx(embed_any_size, path)
    else:
        Path(path).write_bytes(_set_default_input_shape(convert_to_litert(embed_any_size, None), frame))


def convert_to_litert(embed: EmbedFunction, frame: Preprocessing | None) -> bytes:
    """For one image at a time, of the size of `frame`, or without one of any size."""
    function = _build_tf_function(
        embed, (1, *(frame.image_shape if frame else ANY_IMAGE_SHAPE))
    ).get_concrete_function()
    with host.suppress_stderr():
        return tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()


def _set_default_input_shape(model: bytes, frame: Preprocessing) -> bytes:
    """The converter sets a free dimension to 1, so a caller would have to resize the input even for the frame."""
    from tensorflow.lite.python.schema_py_generated import Model

    content = bytearray(model)
    graph = Model.GetRootAs(content).Subgraphs(0)
    graph.Tensors(graph.Inputs(0)).ShapeAsNumpy()[1:] = frame.image_shape
    return bytes(content)


def _write_onnx(embed: EmbedFunction, path: str) -> None:
    try:
        import tf2onnx
    except ImportError:
        raise InputError("ONNX needs tf2onnx: install tpu-training with its [onnx] extra.") from None
    function = _build_tf_function(embed, (None, *ANY_IMAGE_SHAPE))
    tf2onnx.convert.from_function(function, function.input_signature, ONNX_OPSET, output_path=os.fspath(path))


def _build_tf_function(
    embed: EmbedFunction, shape: tuple[int | None, ...]
) -> tf.types.experimental.PolymorphicFunction:
    signature = [tf.TensorSpec(shape, tf.float32, "pixels")]
    return tf.function(lambda pixels: {"vectors": embed(pixels)}, input_signature=signature, autograph=False)
