"""Each stage beside its peer, one after the other. Prints the first table of docs/performance.md.

usage: PEER_PYTHON=… TPU_TRAINING_DATA=… python benchmarks/speed.py [STAGE]…
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import generate_embeddings, get_data_directory, print_comparison, print_row, run_job_process, time_verb
from PIL import Image

import tpu_training
from tpu_training.data.vectors import compute_paired_cosines
from tpu_training.formats.submissions import Submission

MAX_EXTRA_EPOCHS = 2


@functools.cache
def _select_blas_kernel(work):
    """faiss's OpenBLAS does not know the newest processors, so each kernel that this one can run is tried."""
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    sides = generate_embeddings(work / "kernel-q", 1000, 512), generate_embeddings(work / "kernel-i", 20_000, 512)
    choices = [{"OPENBLAS_CORETYPE": name} for name in ["Haswell", *["SkylakeX"] * has_avx512]]
    return min(choices, key=lambda choice: run_job_process("peers", "measure_warm_search", *sides, 100, **choice)[1])


def _time_search(work, query, index, k, train=None, rerank="none"):
    flags = "--rerank", rerank, *(("--train", train) if train else ())
    ours, _ = time_verb("search", "--query", query, "--index", index, "--k", k, "--out", work / "ours.csv", *flags)
    return ours, run_job_process(
        "peers", "search", query, index, k, work / "peer.csv", train, **_select_blas_kernel(work)
    )[0]


def _assert_same_up_to_ties(work, query, index, k):
    query, index = tpu_training.Embeddings.open(query), tpu_training.Embeddings.open(index)
    row_by_id, cosines = {id_: n for n, id_ in enumerate(index.ids)}, []
    for name in ("ours.csv", "peer.csv"):
        ranked = Submission.read(work / name).rankings
        rows = np.array([row_by_id[id_] for query_id in query.ids[:500] for id_ in ranked[query_id].split()])
        cosines.append(compute_paired_cosines(query.vectors, np.arange(len(rows)) // k, index.vectors, rows))
    np.testing.assert_allclose(*cosines, atol=1e-5)


def measure_knn(work):
    for queries, size, width, k, kind in [
        (1000, 20_000, 512, 100, "clustered"),
        (10_000, 400_000, 128, 5, "random"),
        (6000, 400_000, 512, 100, "clustered"),
        (4000, 100_000, 2560, 5, "clustered"),
        (2000, 200_000, 512, 100, "all alike"),
    ]:
        sides = (
            generate_embeddings(work / "q", queries, width, kind),
            generate_embeddings(work / "i", size, width, kind),
        )
        print_comparison(f"kNN, {queries:,} × {size:,} × {width:,}, k = {k}, {kind}", *_time_search(work, *sides, k))
        _assert_same_up_to_ties(work, *sides, k)


def measure_default_search(work):
    sides = generate_embeddings(work / "q", 6000, 512), generate_embeddings(work / "i", 400_000, 512)
    print_comparison("The default `search`, 6,000 × 400,000 × 512", *_time_search(work, *sides, 100, rerank="auto"))
    sides = sides[0], generate_embeddings(work / "j", 100_000, 512)
    note = f"`index` took {time_verb('index', sides[1])[0]:.0f} s"
    print_comparison(
        "The same with a stored graph, 6,000 × 100,000", *_time_search(work, *sides, 100, rerank="auto"), note=note
    )


def measure_look_up(work):
    sides = generate_embeddings(work / "q", 1, 512), generate_embeddings(work / "i", 1_000_000, 512)
    print_comparison(
        "One exact look-up in 1,000,000 × 512",
        *1000 * np.array(run_job_process("ours", "measure_look_up", *sides)[1]),
        "ms",
    )
    seconds, printed = time_verb("index", sides[1], "--approximate")
    note = f"{printed.split(', ')[-1].strip()}; `index` took {seconds:.0f} s"
    print_comparison(
        "The same, approximate", *1000 * np.array(run_job_process("ours", "measure_look_up", *sides)[1]), "ms", note
    )


def measure_soft_labels(work):
    sides = generate_embeddings(work / "q", 2000, 512), generate_embeddings(work / "i", 20_000, 512)
    train = generate_embeddings(work / "t", 100_000, 512, labelled=True)
    print_comparison(
        "Soft labels, 2,000 × 20,000, 100,000 labelled", *_time_search(work, *sides, 100, train, "soft-label")
    )


def measure_head(work):
    for classes in (81_313,):
        ours, peer = (
            run_job_process("ours", "measure_head", classes)[1],
            run_job_process("peers", "measure_head", classes)[1],
        )
        note = (
            f"{ours['seconds'] / ours['products']:.2f}× its products; {ours['bytes'] / peer['bytes']:.2f} of the memory"
        )
        print_comparison(f"Head, {classes:,} classes", ours["seconds"], peer["seconds"], note=note)
        print_row(
            f"Head, 10% of {classes:,}, with the update",
            f"{run_job_process('ours', 'measure_sampled_head', classes)[1]['seconds']:.3g} s",
        )


def write_large_images(directory):
    """Enlarged grocery images with grain, from 2 to 12 megapixels."""
    random = np.random.default_rng(0)
    directory.mkdir()
    grain = random.integers(0, 12, (3000, 4000, 1), np.uint8)
    for n, path in enumerate(sorted((get_data_directory() / "grocery/images").iterdir())[:24]):
        width = round((np.linspace(2e6, 12e6, 24)[n] * 4 / 3) ** 0.5)
        pixels = np.asarray(Image.open(path).convert("RGB").resize((width, width * 3 // 4))).clip(0, 243)
        Image.fromarray(pixels + grain[: len(pixels), :width]).save(directory / f"{n}.jpg", quality=90)
        for copy in range(7):
            shutil.copy(directory / f"{n}.jpg", directory / f"{n}-{copy}.jpg")
    return directory


def measure_photos(work):
    directory = write_large_images(work / "photos")
    ours, _ = time_verb("records", directory, "--max-side", 512, "--out", work / "small")
    print_comparison(
        "`records --max-side 512`, 192 images",
        ours,
        run_job_process("peers", "records", directory, work / "peer.bin")[0],
    )
    _compare_input(work / "full", directory, "2 to 12 megapixels")


def measure_input(work):
    (work / "images").mkdir()
    for path in sorted((get_data_directory() / "whales/images").iterdir())[:2048]:
        shutil.copy(path, work / "images")
    _compare_input(work / "records", work / "images", "whales")


def _compare_input(records, directory, title):
    time_verb("records", directory, "--out", records)
    peer = run_job_process("peers", "measure_training_input", directory, 384)[1]
    rates = run_job_process("ours", "measure_training_input", records, 384)[1]
    for kind, rate in zip(("streaming", "cached"), rates, strict=True):
        print_comparison(f"Training input at 384 px, {title}, {kind}", rate, peer, "images/s")


def _score_plain_knn(work, directory):
    return tpu_training.search(directory / "query", directory / "index", work / "out.csv", rerank="none").scores["none"]


def measure_embed(work):
    data = get_data_directory() / "grocery"
    for model, size in [("efficientnetv2-b0", 128), ("dinov2-s", 126)]:
        words, cache = ("embed", model, data / "index.csv", "--size", size), {"TPU_TRAINING_CACHE": str(work / "cache")}
        first, second = (time_verb(*words, "--out", work / f"{model}-{attempt}", **cache)[0] for attempt in range(2))
        ours = run_job_process("ours", "measure_embed_rate", model, data / "index.csv", size, **cache)[1]
        eager, workers, compiled = run_job_process(
            "peers", "measure_embed_rate", model, data, size, TORCHINDUCTOR_FREEZING="1"
        )[1]
        note = f"eager {eager:.0f}, compiled {compiled:.0f}"
        print_comparison(
            f"`measure_embed`, {model} at {size} px, steady state", ours, max(eager, compiled), "images/s", note
        )
        peer = run_job_process("peers", "embed", model, data, size, workers, work / "p")[0]
        print_comparison("The whole command, 2,020 images", second, peer, note=f"{first:.1f} s the first time")


def measure_start_up(work):
    """Jobs of one batch, each run twice."""
    table = work / "few.csv"
    header, *lines = (get_data_directory() / "grocery/train.csv").read_text().splitlines()
    table.write_text("\n".join([header, *lines[:: len(lines) // 8][:8]]))
    time_verb("records", table, "--images", get_data_directory() / "grocery/images", "--out", work / "few")
    model, size = "efficientnetv2-b0", 128
    training = f"backbone={model}", f"image_size={size}", "epochs=1", "batch_size=8", "warm_start=false"
    for engine in ("tensorflow", "jax"):
        environment = {"TPU_TRAINING_CACHE": str(work / "cache"), "KERAS_BACKEND": engine}
        for words in [("embed", model, work / "few", "--size", size), ("train", work / "few", *training)]:
            times = [time_verb(*words, "--out", work / f"{engine}-{words[0]}-{n}", **environment)[0] for n in range(2)]
            print_row(f"`{words[0]}` of one batch, {engine}", *(f"{seconds:.1f} s" for seconds in times))


def _compare_training(work, name, model, sizes, bar, min_epochs, flip, our_settings, peer_settings):
    """A side's time is that of its run with the fewest epochs, from `min_epochs` up, that reaches the bar.

    `sizes` are those for training and for embedding. Random crops enlarge a subject, so the first is best smaller.
    """
    data, (size, later_size) = get_data_directory() / name, sizes
    storing = time_verb("records", data / "train.csv", "--out", work / "train")[0]

    def train_ours(epochs):
        run = work / f"run{epochs}"
        settings = {"backbone": model, "image_size": size, "epochs": epochs, "augment.flip": flip, **our_settings}
        settings["validation.share"] = 0  # The peer holds nothing out either.
        words = [f"{key}={value}" for key, value in settings.items()]
        seconds = storing + time_verb("train", work / "train", "--out", run, *words)[0]
        for side in ("query", "index"):
            time_verb("embed", run, data / f"{side}.csv", "--size", later_size, "--out", work / "ours" / side)
        return seconds, _score_plain_knn(work, work / "ours")

    def train_peer(epochs):
        seconds = run_job_process("peers", "train", model, data, sizes, epochs, flip, peer_settings, work / "peer")[1]
        return seconds, _score_plain_knn(work, work / "peer")

    def find_min_epoch_count(side):
        for epochs in range(min_epochs, min_epochs + MAX_EXTRA_EPOCHS + 1):
            seconds, score = side(epochs)
            print(f"{side.__name__}, {epochs} epochs: {score:.3f} in {seconds:.0f} s", file=sys.stderr)
            if score >= bar:
                break
        return seconds, f"{side.__name__}: {score:.3f} after {epochs}"

    if peer_settings.get("compiles"):  # Its timed runs find the compiler's cache full.
        run_job_process("peers", "train", model, data, sizes, 1, flip, peer_settings, None)
    (our_seconds, our_note), (peer_seconds, peer_note) = (
        find_min_epoch_count(train_ours),
        find_min_epoch_count(train_peer),
    )
    print_comparison(
        f"Training to mAP@100 {bar}, {name}, {model}", our_seconds, peer_seconds, note=f"{our_note}; {peer_note}"
    )


def measure_grocery_cnn(work):
    settings = {"batch_size": 32, "frozen_blocks": 5, "backbone_rate_factor": 0.5, "learning_rate": 1.5e-3}
    ours = {**settings, "head.learning_rate_factor": 1}
    _compare_training(work, "grocery", "efficientnetv2-b0", (96, 128), 0.68, 1, True, ours, settings)


def measure_grocery_transformer(work):
    peers = {"batch_size": 32, "frozen_blocks": 8, "backbone_rate_factor": 0.1, "learning_rate": 1.5e-3}
    ours = {"refit_projection": False, **{f"augment.{key}": 0 for key in ("rotation_degrees", "shear", "colour")}}
    ours |= {"head.learning_rate_factor": 1}
    _compare_training(work, "grocery", "dinov2-s", (98, 126), 0.78, 2, True, ours, peers)


def measure_omniglot(work):
    """Only here are there enough steps for `torch.compile` to have a chance of paying."""
    settings = {"batch_size": 64, "frozen_blocks": 0, "backbone_rate_factor": 1, "learning_rate": 3e-3}
    _compare_training(
        work, "omniglot", "efficientnetv2-b0", (64, 64), 0.63, 2, False, settings, {**settings, "compiles": True}
    )


def measure_whales(work):
    settings = {"batch_size": 64, "frozen_blocks": 0, "backbone_rate_factor": 1, "learning_rate": 1.5e-3}
    ours = {**settings, "head.kind": "arcface", "head.learning_rate_factor": 10}
    ours |= {"augment.min_area": 0.7, "augment.rotation_degrees": 0, "augment.shear": 0}
    _compare_training(
        work,
        "whales",
        "efficientnetv2-b0",
        (128, 128),
        0.31,
        6,
        False,
        {**ours, "augment.greyscale": 0},
        {**settings, "min_area": 0.7},
    )


if __name__ == "__main__":
    searching = measure_knn, measure_default_search, measure_look_up, measure_soft_labels
    training = measure_grocery_cnn, measure_grocery_transformer, measure_omniglot, measure_whales
    stages = {
        stage.__name__.removeprefix("measure_"): stage
        for stage in (
            *searching,
            measure_head,
            measure_photos,
            measure_input,
            measure_embed,
            measure_start_up,
            *training,
        )
    }
    for name in sys.argv[1:] or stages:
        with tempfile.TemporaryDirectory() as directory:
            stages[name](Path(directory))
