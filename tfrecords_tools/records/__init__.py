"""TFRecord shards and their manifest: the writer and the reader."""
