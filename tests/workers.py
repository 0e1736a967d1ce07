"""Trains and embeds on two worker processes. Start it in a network namespace, where only loopback exists."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def launch_workers():
    assert [
        name
        for _, name in socket.if_nameindex()
        if name != "lo" and not name.startswith(("sit", "tunl", "ip6", "gre", "erspan", "ip_"))
    ] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    socket.sethostname("localhost")
    cluster = {"worker": ["127.0.0.1:23451", "127.0.0.1:23452"]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
    workers = [
        subprocess.Popen([sys.executable, __file__, *sys.argv[1:]], env={**os.environ, "TF_CONFIG": config})
        for config in configs
    ]
    try:
        sys.exit(max(abs(worker.wait(240)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


def run_worker(records, out, settings):
    import tpu_training
    from tpu_training.data.training_images import TrainingImageLoader

    iter_training_batches, trained_on = TrainingImageLoader.iter_training_batches, []

    def record_requests(self, requests, batch_size):
        requests = list(requests)
        trained_on.extend(row for request in requests for row in request.rows.tolist())
        return iter_training_batches(self, requests, batch_size)

    TrainingImageLoader.iter_training_batches = record_requests
    if records.endswith(".yaml"):
        assert tpu_training.pipeline(records, f"{out}/job", **json.loads(settings)).finished
        return
    run = tpu_training.train(records, f"{out}/run", **json.loads(settings))
    assert len(tpu_training.embed(run, records, out=f"{out}/vectors")) == 60
    with open(f"{out}/read-{json.loads(os.environ['TF_CONFIG'])['task']['index']}.json", "w") as file:
        json.dump(trained_on, file)


if __name__ == "__main__":
    run_worker(*sys.argv[1:]) if "TF_CONFIG" in os.environ else launch_workers()
