"""gcp-storage-emulator on 127.0.0.1, with the write precondition that it lacks."""

import contextlib
import itertools
import socket
import socketserver
import urllib.parse
from http import HTTPStatus

import pytest

from tfrecords_tools.common import storage


@contextlib.contextmanager
def serve_bucket(failure_interval=0):
    """Serves gs://test. Every nth request is refused with a 503; yields the methods of those."""
    server = pytest.importorskip("gcp_storage_emulator.server")
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.handlers import objects
    from gcsfs.core import GCSFileSystem

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    handle, upload, numbers, refused = server.Router.handle, objects._multipart_upload, itertools.count(1), []

    def handle_unreliably(router, method):
        handler = router._request_handler
        if not failure_interval or next(numbers) % failure_interval:
            return handle(router, method)
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        refused.append(method)
        return handler.send_error(503)

    def upload_conditionally(request, response, backend):
        query = urllib.parse.parse_qs(urllib.parse.urlparse(request.full_url).query)
        if query.get("ifGenerationMatch") == ["0"]:
            with contextlib.suppress(NotFound):
                backend.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"])
                response.status = HTTPStatus.PRECONDITION_FAILED
                return response.json({"error": {"code": 412, "message": "Precondition failed"}})
        return upload(request, response, backend)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        patch.setattr(socketserver.TCPServer, "request_queue_size", 256)
        patch.setattr(server.Router, "handle", handle_unreliably)
        patch.setattr(objects, "_multipart_upload", upload_conditionally)
        GCSFileSystem.clear_instance_cache()
        with server.create_server("127.0.0.1", port, in_memory=True, default_bucket="test"):
            assert storage._get_filesystem("gs://test").credentials.method == "anon"
            yield refused
        GCSFileSystem.clear_instance_cache()
