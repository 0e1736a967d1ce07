"""The same jobs with faiss, timm and pytorch-metric-learning. Runs under PEER_PYTHON."""

import csv
import io
import os
import time
from pathlib import Path

import numpy as np
from common import HEAD_BATCH, INPUT_BATCH_SIZE, STEADY_IMAGES, WIDTH, get_peak_bytes, measure_best_seconds, serve_job


def _read_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))[1:]


def _search_flat(queries, vectors, k):
    import faiss

    return faiss.knn(queries, vectors, k, faiss.METRIC_INNER_PRODUCT)  # IndexFlatIP's search, without its copy.


def _load_embeddings(directory):
    import faiss

    vectors = np.load(f"{directory}/vectors.npy")
    faiss.normalize_L2(vectors)
    return vectors, _read_rows(f"{directory}/items.csv")


def search(query, index, k, out, train=None):
    (queries, query_items), (vectors, items) = _load_embeddings(query), _load_embeddings(index)
    neighbours = _search_flat(queries, vectors, k)[1].tolist()
    if train:
        from scipy.sparse import csr_array

        labelled, labelled_items = _load_embeddings(train)
        labels = np.unique([label for _, label in labelled_items], return_inverse=True)[1]

        def compute_label_scores(side):
            cosines, voters = _search_flat(side, labelled, 5)
            return csr_array(
                (cosines.ravel(), (np.arange(len(side)).repeat(5), labels[voters.ravel()])),
                (len(side), labels.max() + 1),
            )

        similar = compute_label_scores(queries) @ compute_label_scores(vectors).T
        for n, (start, end) in enumerate(zip(similar.indptr[:-1], similar.indptr[1:], strict=True)):
            ranked = similar.indices[start:end][np.argsort(-similar.data[start:end])[:k]].tolist()
            neighbours[n] = list(dict.fromkeys(ranked + neighbours[n]))[:k]
    lines = (
        f"{item[0]},{' '.join(items[row][0] for row in rows)}\n"
        for item, rows in zip(query_items, neighbours, strict=True)
    )
    Path(out).write_text("id,images\n" + "".join(lines))


def measure_warm_search(query, index, k):
    """From vectors in memory that are not known to be normalised, as ours."""
    import faiss

    queries, vectors = _load_embeddings(query)[0], _load_embeddings(index)[0]

    def search():
        faiss.normalize_L2(queries), faiss.normalize_L2(vectors)
        _search_flat(queries, vectors, k)

    return measure_best_seconds(search, 5)


def measure_head(classes):
    _measure_head(100)
    return _measure_head(classes)


def _measure_head(classes):
    import torch
    from pytorch_metric_learning.losses import ArcFaceLoss

    before = get_peak_bytes()
    loss = ArcFaceLoss(classes, WIDTH)
    embeddings, labels = torch.randn(HEAD_BATCH, WIDTH, requires_grad=True), torch.randint(classes, (HEAD_BATCH,))

    def run_step():
        loss.zero_grad()
        loss(embeddings, labels).backward()

    return {"seconds": measure_best_seconds(run_step, 2), "bytes": get_peak_bytes() - before}


def _shrink_image(path):
    from PIL import Image

    image, buffer = Image.open(path), io.BytesIO()
    image.draft("RGB", (512, 512 * image.height // image.width))
    image = image.convert("RGB")
    scale = 512 / max(image.size)
    image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC).save(
        buffer, "JPEG", quality=95
    )
    return buffer.getvalue()


def records(directory, out):
    import multiprocessing

    with multiprocessing.Pool() as pool, open(out, "wb") as file:
        file.writelines(pool.imap(_shrink_image, sorted(Path(directory).rglob("*.jpg")), 4))


def _select_precision():
    """bfloat16 where the CPU has it; elsewhere it is emulated, and many times slower."""
    import torch

    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


class _ImageDataset:
    def __init__(self, paths, labels, size, flip=None, min_area=None):
        import torch
        from torchvision.transforms import v2

        shape = (
            [v2.Resize((size, size))]
            if flip is None
            else [v2.RandomResizedCrop(size, (min_area or 0.35, 1)), v2.RandomHorizontalFlip(flip / 2)]
        )
        if min_area:  # A large crop of a wide image fits only once the image is square.
            shape.insert(0, v2.Resize((size * 5 // 4,) * 2))
        scaling = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.paths, self.labels, self.draft_side = paths, labels, 2 * size
        self.transform = v2.Compose([*shape, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), scaling])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, n):
        from PIL import Image

        image = Image.open(self.paths[n])
        image.draft("RGB", (self.draft_side, self.draft_side))
        return self.transform(image.convert("RGB")), self.labels[n]


def measure_training_input(directory, size):
    """Only a random crop and a flip, in uint8, from JPEGs that are decoded at a reduced scale where possible."""
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    paths = sorted(Path(directory).rglob("*.jpg"))
    dataset = _ImageDataset(paths, [0] * len(paths), size, True)
    dataset.draft_side = size * 5 // 4
    dataset.transform = v2.Compose([v2.PILToTensor(), *dataset.transform.transforms[:2]])
    loader = DataLoader(dataset, INPUT_BATCH_SIZE, num_workers=os.cpu_count(), persistent_workers=True)
    return len(paths) / measure_best_seconds(lambda: sum(1 for _ in loader), 1)


CHECKPOINTS = {"efficientnetv2-b0": "tf_efficientnetv2_b0.in1k", "dinov2-s": "vit_small_patch14_reg4_dinov2.lvd142m"}


def _create_backbone(model, size):
    import timm
    import torch

    options = {"img_size": size} if model == "dinov2-s" else {}
    backbone = timm.create_model(CHECKPOINTS[model], pretrained=True, num_classes=0, **options)
    return backbone.to(memory_format=torch.channels_last)


def _compute_vectors(network, dataset, workers=0):
    import torch

    network.eval()
    with torch.inference_mode(), _select_precision():
        batches = torch.utils.data.DataLoader(dataset, 32, num_workers=workers)
        return torch.nn.functional.normalize(
            torch.cat([network(x.contiguous(memory_format=torch.channels_last)).float() for x, _ in batches])
        ).numpy()


def _open_table(data, name, size, flip=None, min_area=None):
    images, labels = zip(*_read_rows(f"{data}/{name}.csv"), strict=True)
    return _ImageDataset(
        [f"{data}/images/{image}" for image in images], np.unique(labels, return_inverse=True)[1], size, flip, min_area
    )


def embed(model, data, size, workers, out):
    np.save(out, _compute_vectors(_create_backbone(model, size), _open_table(data, "index", size), workers))


def measure_embed_rate(model, data, size):
    """Images a second once the model is loaded, and the number of loader workers that gives it; then, compiled."""
    import torch

    network, dataset = _create_backbone(model, size), _open_table(data, "index", size)
    dataset.paths = dataset.paths[:STEADY_IMAGES]

    def measure_rate(network, workers):
        return STEADY_IMAGES / measure_best_seconds(lambda: _compute_vectors(network, dataset, workers), 1)

    eager, workers = max((measure_rate(network, workers), workers) for workers in (0, 1))
    return eager, workers, measure_rate(torch.compile(network), workers)


def _freeze_blocks(backbone, count):
    """The stem and so many blocks. As ours then do, all its batch norms keep the pretrained statistics."""
    if hasattr(backbone, "patch_embed"):
        backbone.requires_grad_(False).blocks[count:].requires_grad_(True)
    elif count:
        blocks = [block for stage in backbone.eval().blocks for block in stage]
        for part in (backbone.conv_stem, backbone.bn1, *blocks[:count]):
            part.requires_grad_(False)


def train(model, data, sizes, epochs, flip, settings, out):
    """ArcFace (30, 0.3), and AdamW on one cycle. Saves the query and index vectors.

    Returns the seconds until the model was trained, imports included. Without `out`, it takes only one step.
    """
    started = time.perf_counter()
    import torch
    from pytorch_metric_learning.losses import ArcFaceLoss

    torch.manual_seed(0)
    size, later_size = sizes
    backbone = _create_backbone(model, size)
    _freeze_blocks(backbone, settings["frozen_blocks"])
    network = torch.nn.Sequential(
        backbone, torch.nn.Linear(backbone.num_features, WIDTH, bias=False), torch.nn.BatchNorm1d(WIDTH)
    )
    dataset = _open_table(data, "train", size, flip, settings.get("min_area"))
    loss = ArcFaceLoss(
        int(dataset.labels.max()) + 1,
        WIDTH,
        margin=np.degrees(0.3),
        scale=30,
        weight_init_func=torch.nn.init.xavier_uniform_,
    )
    batches = torch.utils.data.DataLoader(dataset, settings["batch_size"], shuffle=True, drop_last=True, num_workers=1)
    forward = torch.compile(network) if settings.get("compiles") else network
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in (backbone, network[1:], loss)], fused=True)
    rates = [settings["learning_rate"] * factor for factor in (settings["backbone_rate_factor"], 1, 10)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, epochs * len(batches), pct_start=0.2)
    for _ in range(epochs):
        for images, labels in batches:
            with _select_precision():
                embeddings = forward(images.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            loss(embeddings.float(), labels).backward()
            optimizer.step()
            schedule.step()
            if out is None:
                return None
    seconds = time.perf_counter() - started
    if model == "dinov2-s":
        backbone.set_input_size((later_size, later_size))
    for name in ("query", "index"):
        os.makedirs(f"{out}/{name}", exist_ok=True)
        np.save(f"{out}/{name}/vectors.npy", _compute_vectors(network, _open_table(data, name, later_size)))
        Path(f"{out}/{name}/items.csv").write_text(Path(f"{data}/{name}.csv").read_text())
    return seconds


if __name__ == "__main__":
    serve_job(globals())
