"""A SavedModel that goes from image bytes to unit vectors, with no Python around it."""

import functools
from dataclasses import replace

import keras
import tensorflow as tf

from tpu_training.models.networks import compute_normalized_embeddings
from tpu_training.models.preprocessing import BORDER_GREY, JPEG_DOWNSCALE_RATIOS, ROUNDING_OFFSET, Preprocessing

EXIF_SEARCH_BYTES = 2**16


def save_serving_model(model: keras.Model, preprocessing: Preprocessing, directory: str) -> None:
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "images")], autograph=False)
    def embed(images: tf.Tensor) -> tf.Tensor:
        pixels = tf.map_fn(
            lambda content: _decode_and_preprocess(content, preprocessing),
            images,
            fn_output_signature=tf.TensorSpec((preprocessing.height, preprocessing.width, 3), tf.uint8),
        )
        return compute_normalized_embeddings(
            lambda inputs: model(tf.cast(inputs, tf.float32), training=False), pixels, preprocessing
        )

    module.__call__ = embed
    named = tf.function(
        lambda images: {"vectors": embed(images)}, input_signature=embed.input_signature, autograph=False
    )
    tf.saved_model.save(module, directory, signatures={"serving_default": named})


def _decode_and_preprocess(content: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    """What `records` does in Pillow has to be done in the graph here."""

    def decode_jpeg() -> tf.Tensor:
        def has_orientation(*values: int) -> tf.Tensor:
            return tf.reduce_any(orientation == tf.constant(values))

        orientation, on_its_side = (
            _read_exif_orientation(content),
            replace(preprocessing, height=preprocessing.width, width=preprocessing.height),
        )
        pixels = tf.cond(
            has_orientation(5, 6, 7, 8),
            lambda: tf.transpose(_decode_and_resize_jpeg(content, on_its_side), (1, 0, 2)),
            lambda: _decode_and_resize_jpeg(content, preprocessing),
        )
        pixels = tf.where(has_orientation(2, 3, 6, 7), pixels[:, ::-1], pixels)
        return tf.where(has_orientation(3, 4, 7, 8), pixels[::-1], pixels)

    def decode_other_format() -> tf.Tensor:
        pixels = tf.io.decode_image(content, expand_animations=False)
        pixels = tf.cast(tf.reshape(pixels, tf.shape(pixels)[-3:]), tf.float32)
        channels = tf.shape(pixels)[2]
        colour = tf.gather(pixels, tf.where(channels < 3, 0, tf.range(3)), axis=2)
        opacity = tf.where(channels % 2 == 0, pixels[..., -1:] / 255, 1.0)
        return resize_image(tf.round(colour * opacity + 255 * (1 - opacity)), preprocessing)

    return round_to_uint8(tf.cond(tf.io.is_jpeg(content), decode_jpeg, decode_other_format))


def _decode_and_resize_jpeg(content: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    """At the smallest of libjpeg's scales that is at least as large as `preprocessing`."""
    sides = tf.io.extract_jpeg_shape(content)[:2]
    is_large_enough = sides >= [
        [preprocessing.height * ratio, preprocessing.width * ratio] for ratio in JPEG_DOWNSCALE_RATIOS[1:]
    ]
    level = tf.reduce_sum(tf.cast(tf.reduce_all(is_large_enough, axis=1), tf.int32))

    def decode_at_ratio(ratio: int) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(content, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")
        return pixels[: sides[0] // ratio, : sides[1] // ratio]

    branches = [functools.partial(decode_at_ratio, ratio) for ratio in JPEG_DOWNSCALE_RATIOS]
    return resize_image(tf.switch_case(level, branches), preprocessing)


def resize_image(pixels: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    pixels, size = tf.ensure_shape(pixels, (None, None, 3)), (preprocessing.height, preprocessing.width)
    if preprocessing.fit == "squeeze":
        return tf.image.resize(pixels, size, antialias=True)
    sides = tf.cast(tf.shape(pixels)[:2], tf.float32)
    fitted = tf.maximum(tf.cast(tf.round(sides * tf.reduce_min(size / sides)), tf.int32), 1)
    top, left = tf.unstack((size - fitted) // 2)
    around_grey = tf.image.resize(pixels, fitted, antialias=True) - BORDER_GREY
    return tf.ensure_shape(tf.image.pad_to_bounding_box(around_grey, top, left, *size) + BORDER_GREY, (*size, 3))


def round_to_uint8(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(pixels + ROUNDING_OFFSET, 0, 255), tf.uint8)


def _read_exif_orientation(content: tf.Tensor) -> tf.Tensor:
    """Finds EXIF's orientation entry (tag 0x0112, one short) in either byte order."""
    head = tf.io.decode_raw(content, tf.uint8, fixed_length=EXIF_SEARCH_BYTES)
    words = tf.cast(tf.stack([head[shift : EXIF_SEARCH_BYTES - 9 + shift] for shift in range(10)], axis=1), tf.int32)
    entries = tf.constant([[0x01, 0x12, 0, 3, 0, 0, 0, 1], [0x12, 0x01, 3, 0, 1, 0, 0, 0]])
    is_entry = tf.reduce_any(tf.reduce_all(words[:, None, :8] == entries, axis=2), axis=1)
    return tf.concat([tf.boolean_mask(words[:, 8] + words[:, 9], is_entry), [1]], 0)[0]
