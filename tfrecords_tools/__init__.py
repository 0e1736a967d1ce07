"""Tables, boxes and images in; TFRecord shards and a manifest out; reading them back.

Nothing here imports TensorFlow or `tpu_training`.
"""
