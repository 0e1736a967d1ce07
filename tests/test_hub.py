"""Each way in which a download fails names its own cause. The hub is a server on 127.0.0.1."""

import http.server
import threading

import pytest

from tfrecords_tools.common.errors import InputError
from tpu_training.models.hub import download_checkpoint

RESPONSES = {
    "gated": (403, "GatedRepo", "accept its terms"),
    "misspelt": (404, "RepoNotFound", "Check its spelling"),
    "pickled": (404, "EntryNotFound", "pickled checkpoints are not loaded"),
}


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code, _ = RESPONSES.get(self.path.split("/")[2], (404, "", ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("name", RESPONSES)
def test_a_refusal_names_its_cause(name, tmp_path, monkeypatch):
    from huggingface_hub import constants

    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        with pytest.raises(InputError, match=RESPONSES[name][2]) as raised:
            download_checkpoint(f"owner/{name}")
        server.shutdown()
    assert "internet" not in str(raised.value)
