"""How fast training reads records from a bucket that answers each request after 40 ms. The bucket is a local stand-in.

usage: python benchmarks/bucket.py
"""

import asyncio
import multiprocessing
import os
import socket
import time

import numpy as np
from aiohttp import web
from common import print_row

from tfrecords_tools.records.fetching import RecordLocations
from tpu_training.data.samplers import iter_epoch_requests, sample_shuffled_epoch

DELAY_SECONDS, RECORD_BYTES, RECORDS, SHARD_RECORDS, BATCH = 0.04, 150_000, 20_480, 2048, 128


def serve_records(listener):
    content = memoryview(bytes(64 * RECORD_BYTES))

    async def handle_request(request):
        await asyncio.sleep(DELAY_SECONDS)
        return web.Response(body=content[: request.http_range.stop - request.http_range.start], status=206)

    app = web.Application()
    app.router.add_get("/{path:.*}", handle_request)
    web.run_app(app, sock=listener, print=None, backlog=4096)


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    server = multiprocessing.Process(target=serve_records, args=[listener], daemon=True)
    server.start()
    os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    import fsspec.config

    fsspec.config.conf["gs"] = fsspec.config.conf["gcs"] = {"token": "anon", "project": "test"}
    shards, record_indices = np.divmod(np.arange(RECORDS), SHARD_RECORDS)
    paths = [f"gs://bucket/shard-{number}" for number in np.unique(shards)]
    records = RecordLocations(paths, shards, record_indices * RECORD_BYTES, (record_indices + 1) * RECORD_BYTES)
    list(records.fetch_records(np.arange(1)))
    order, _ = sample_shuffled_epoch(np.arange(RECORDS), BATCH, 0, 0)
    windows = (request.rows for request in iter_epoch_requests(order, 0, slice(0, BATCH), 0, 0))
    started = time.perf_counter()
    count = sum(1 for window in records.prefetch_windows(windows) for _ in window)
    print_row("Reading records of 150 kB from a bucket", f"{count / (time.perf_counter() - started):,.0f} images/s")
    server.terminate()


if __name__ == "__main__":
    main()
