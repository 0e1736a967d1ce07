"""The parts of tpu-training that are timed below the command line."""

import numpy as np
from common import (
    HEAD_BATCH,
    INPUT_BATCH_SIZE,
    STEADY_IMAGES,
    WIDTH,
    get_peak_bytes,
    make_train_step,
    measure_best_seconds,
    serve_job,
)

import tpu_training
from tpu_training import config, engines
from tpu_training.search.index import SingleQueryIndex

RANDOM = np.random.default_rng(0)


def measure_head(classes):
    _measure_head(100)  # So that the compiler's own memory is not counted, on either side.
    return _measure_head(classes)


def _measure_head(classes):
    """Forward and backward, as the step runs them. Also times the three matrix products alone."""
    engine = engines.get_engine()
    from keras import ops

    from tpu_training.models.margins import MarginLoss

    def run_program(state, batch, replicas):
        def compute_loss(at):
            constants = (
                ops.arange(classes, dtype="int32"),
                classes,
                ops.array(0.5, "float32"),
                ops.array(0.3, "float32"),
            )
            return ops.mean(
                MarginLoss(True, 64.0).compute_losses(at["embeddings"], batch["labels"], at["centres"], *constants)[0]
            ), ()

        gradients, _ = replicas.compute_gradients(
            compute_loss, {"embeddings": batch["embeddings"], "centres": state["centres"]}
        )
        return {}, {name: ops.sum(gradient) for name, gradient in gradients.items()}

    before = get_peak_bytes()
    state = engine.create_device_state({"centres": RANDOM.standard_normal((classes, 1, WIDTH), np.float32)})
    embeddings = RANDOM.standard_normal((HEAD_BATCH, WIDTH), np.float32)
    step, batch = (
        engine.compile_program(run_program, state),
        {"embeddings": embeddings[None], "labels": RANDOM.integers(classes, size=(1, HEAD_BATCH), dtype=np.int32)},
    )
    result = {"seconds": measure_best_seconds(lambda: step(batch)), "bytes": get_peak_bytes() - before}
    centres = RANDOM.standard_normal((classes, WIDTH), np.float32)

    def compute_products():
        cosines = embeddings @ centres.T
        return cosines @ centres, cosines.T @ embeddings

    return {**result, "products": measure_best_seconds(compute_products)}


def measure_sampled_head(classes):
    """A whole update, under a network that does next to nothing."""
    engine = engines.get_engine()
    import keras

    inputs = keras.Input((WIDTH,))
    model = keras.Model(inputs, keras.layers.BatchNormalization(name="norm")(inputs))
    step = make_train_step(
        model,
        config.load_settings(config.Optimisation, {"batch_size": HEAD_BATCH, "head.sample_share": 0.1}),
        classes,
        100,
    )
    update, shape = (
        engine.compile_program(step, engine.create_device_state(step.build_initial_state(), step.layout)),
        (1, 1, 1, HEAD_BATCH),
    )
    batch = {
        "inputs": RANDOM.standard_normal((*shape, WIDTH), np.float32),
        "labels": RANDOM.integers(classes, size=shape, dtype=np.int32),
        "margins": np.full(shape, 0.5, np.float32),
        "is_real": np.ones(shape, np.float32),
        "count": np.ones(1, np.int32),
        "stop": np.zeros(1, np.int32),
    }
    return {"seconds": measure_best_seconds(lambda: update(batch))}


def measure_training_input(records, size):
    """Images a second, as training's prefetch thread gets them: streaming, and from the cache."""
    from tfrecords_tools.records.reader import Records
    from tpu_training.data.samplers import iter_epoch_requests, sample_shuffled_epoch
    from tpu_training.training.image_inputs import ImageInputs

    images = Records.open(records)
    order, _ = sample_shuffled_epoch(np.arange(len(images)), INPUT_BATCH_SIZE, 0, 0)

    def measure_rate(**settings):
        loader = ImageInputs(images, config.TrainConfig(image_size=size, **settings)).make_training_loader(0)

        def load_epoch():
            for _ in loader.iter_training_batches(iter_epoch_requests(order, 0, slice(None), 0, 0), INPUT_BATCH_SIZE):
                pass

        return order.size / measure_best_seconds(load_epoch, 1)

    return [measure_rate(backbone="efficientnetv2-s", image_cache_gib=gib) for gib in (0, 16)]


def measure_embed_rate(model, table, size):
    """Images a second once the model is loaded and traced."""
    from tfrecords_tools.sources.file_dataset import open_images
    from tpu_training.inference.embedder import Embedder

    embedder, images, rows = Embedder.open(model, size), open_images(table), np.arange(STEADY_IMAGES)
    forward, feed = embedder.make_runner(len(rows)), embedder.make_loader(images)
    return len(rows) / measure_best_seconds(lambda: list(forward.iter_output_batches(feed, rows)), 1)


def measure_look_up(query, index):
    """Seconds for one query's ten nearest, and for NumPy's bare product."""
    from tpu_training.reranking.task import SearchTask

    queries, stored = (tpu_training.Embeddings.open(side) for side in (query, index))
    searcher, one = (
        SearchTask.from_embeddings(queries, stored).approximate_index or SingleQueryIndex(stored.vectors),
        queries.vectors[:1],
    )
    return measure_best_seconds(lambda: searcher.search(one, 10)), measure_best_seconds(lambda: stored.vectors @ one[0])


if __name__ == "__main__":
    serve_job(globals())
