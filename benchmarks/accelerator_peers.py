"""accelerator.py's jobs with timm and PyTorch. Runs under PEER_PYTHON."""

import os

import numpy as np
import timm
import torch
from common import WIDTH, measure_best_seconds, serve_job
from torch.nn.functional import cross_entropy, normalize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILE_MODE = os.environ.get("PEER_COMPILE_MODE", "reduce-overhead")
torch.backends.cudnn.benchmark = True


def _build_network(job):
    backbone = timm.create_model(job["timm_name"], num_classes=0)
    layers = backbone, torch.nn.Linear(backbone.num_features, WIDTH, bias=False), torch.nn.BatchNorm1d(WIDTH)
    network = torch.nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)

    @torch.compile(mode=COMPILE_MODE, disable=DEVICE == "cpu")
    def call(pixels):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return network(pixels.permute(0, 3, 1, 2) / 127.5 - 1).float()

    return network, call


def _make_pixels(job):
    shape = job["batch_size"], job["image_size"], job["image_size"], 3
    return torch.randint(256, shape, dtype=torch.uint8, pin_memory=DEVICE == "cuda")


def _iter_device_batches(pixels, count):
    """From pinned memory and on a stream of its own, so that transfers overlap the computation."""
    if DEVICE == "cpu":
        yield from [pixels] * count
        return
    stream = torch.cuda.Stream()
    for _ in range(count):
        with torch.cuda.stream(stream):
            batch = pixels.to(DEVICE, non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream())
        torch.compiler.cudagraph_mark_step_begin()
        yield batch


@torch.compile(disable=DEVICE == "cpu")
def _compute_arcface_loss(embeddings, centres, labels, scale=30.0, margin=0.3):
    """pytorch-metric-learning's has data-dependent shapes, which synchronise with the host at every step."""
    cosines = normalize(embeddings) @ normalize(centres).T
    targets = torch.cos(cosines.gather(1, labels[:, None]).clamp(-0.9999, 0.9999).acos() + margin)
    return cross_entropy(scale * cosines.scatter(1, labels[:, None], targets), labels)


def measure_training(job):
    torch.set_float32_matmul_precision("high")  # As JAX's default.
    (network, call), centres = (
        _build_network(job),
        torch.randn(job["classes"], WIDTH, device=DEVICE, requires_grad=True),
    )
    parameters = [*network.parameters(), centres]
    optimizer, pixels = torch.optim.AdamW(parameters, fused=True), _make_pixels(job)
    labels, step_count = torch.randint(job["classes"], (len(pixels),), device=DEVICE), job["calls"] * job["steps"]

    def run_updates():
        for batch in _iter_device_batches(pixels, step_count):
            optimizer.zero_grad()
            loss = _compute_arcface_loss(call(batch), centres, labels)
            loss.backward()
            optimizer.step()
        return loss.item()

    return step_count * len(pixels) / measure_best_seconds(run_updates)


@torch.inference_mode()
def measure_embedding(job):
    (network, call), pixels, batch_count = _build_network(job), _make_pixels(job), job["calls"] * job["steps"]
    network.eval()
    torch._inductor.config.freezing = True  # Folds the batch norms into the convolutions.

    def embed():
        batches = _iter_device_batches(pixels, batch_count)
        return torch.cat([normalize(call(batch)) for batch in batches]).cpu()

    return batch_count * len(pixels) / measure_best_seconds(embed)


def measure_search(query, index, k):
    """In float32 without TF32, which would change the neighbours."""
    queries, vectors = (torch.from_numpy(np.load(f"{side}/vectors.npy")) for side in (query, index))

    def put_on_device(rows):
        return normalize(rows.to(DEVICE))

    def find_nearest(unit_vectors):
        results = [(tile @ unit_vectors.T).topk(k) for tile in put_on_device(queries).split(2048)]
        return [torch.cat(parts).cpu() for parts in zip(*results, strict=True)]

    resident = put_on_device(vectors)
    return [
        measure_best_seconds(lambda: find_nearest(put_on_device(vectors))),
        measure_best_seconds(lambda: find_nearest(resident)),
    ]


if __name__ == "__main__":
    serve_job(globals())
