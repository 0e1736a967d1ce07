"""`crop_and_resize` for inputs of any size, in the few operations that both ONNX and LiteRT have."""

import tensorflow as tf

from tpu_training.models.preprocessing import BORDER_GREY, ROUNDING_OFFSET, Preprocessing


def resize_batch(pixels: tf.Tensor, frame: Preprocessing) -> tf.Tensor:
    """From float32 (batch, any height, any width, 3) to the frame's size. Pixels of that size are only rounded."""
    shape, frame_sides = tf.shape(pixels), tf.constant([frame.height, frame.width], tf.float32)
    sides = tf.cast(shape[1:3], tf.float32)
    fitted = frame_sides
    if frame.fit == "pad":
        fitted = tf.maximum(tf.round(sides * tf.reduce_min(frame_sides / sides)), 1)
    row_weights = _compute_weights(shape[1], fitted[0], frame.height)
    column_weights = _compute_weights(shape[2], fitted[1], frame.width)

    def resample_last_axis(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.reshape(values, (-1, tf.shape(weights)[0])), weights)

    # A border has no weights, so it gets the value that is subtracted here.
    planes = resample_last_axis(tf.transpose(pixels - BORDER_GREY, (0, 3, 1, 2)), column_weights)
    planes = tf.transpose(tf.reshape(planes, (-1, shape[1], frame.width)), (0, 2, 1))
    planes = tf.reshape(resample_last_axis(planes, row_weights), (pixels.shape[0] or -1, 3, frame.width, frame.height))
    return tf.floor(tf.transpose(planes, (0, 3, 2, 1)) + (BORDER_GREY + ROUNDING_OFFSET))


def _compute_weights(input_count: tf.Tensor, fitted_count: tf.Tensor, output_count: int) -> tf.Tensor:
    """(input_count, output_count): Pillow's anti-aliased bilinear filter, onto the middle `fitted_count` outputs."""
    stride = tf.cast(input_count, tf.float32) / fitted_count
    output_centres = tf.range(output_count, dtype=tf.float32) + 0.5 - tf.floor((output_count - fitted_count) / 2)
    input_centres = tf.cast(tf.range(input_count), tf.float32)[:, None] + 0.5
    weights = tf.maximum(1 - tf.abs(input_centres - output_centres * stride) / tf.maximum(stride, 1), 0)
    is_inside = tf.cast((output_centres > 0) & (output_centres < fitted_count), tf.float32)
    return weights * is_inside / tf.maximum(tf.reduce_sum(weights, axis=0), 1e-6)
