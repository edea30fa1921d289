"""A fake OpenThinkIMG tool server for tests, which acts as both the controller and a worker, on loopback."""

import base64
import io
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.batches import noise


def encoded(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


HANG, DROP, BUSY = object(), object(), object()
PICTURE = encoded(noise(64, 32))
# Each reply, with the failure that it counts as and the pictures that it brings.
REPLIES = {
    "no image": ({"text": "Error rate, 2020", "error_code": 0}, None, 0),
    "null image": ({"text": "ok", "error_code": 0, "edited_image": None}, None, 0),
    "one image": ({"text": "ok", "error_code": 0, "edited_image": PICTURE}, None, 1),
    "two images": ({"text": "", "edited_image": [PICTURE, f"data:image/png;base64,{PICTURE}"]}, None, 2),
    "error in text": ({"text": "Error when drawing: no point", "error_code": 0}, "exception", 0),
    "nothing found": ({"text": "No valid points extracted.", "error_code": 0}, "bad_arguments", 0),
    "overloaded": ({"text": "**NETWORK ERROR DUE TO HIGH TRAFFIC.**", "error_code": 0}, "exception", 0),
    "error code": ({"text": "", "error_code": 50001}, "exception", 0),
    "a path for an image": ({"text": "ok", "edited_image": "edited.png"}, "exception", 0),
    "not JSON": (b"<html>", "exception", 0),
    "too large": ({"text": "x" * 2**21}, "exception", 0),
    "status 503": (BUSY, "outage", 0),
    "dropped": (DROP, "outage", 0),
    "hang": (HANG, "outage", 0),
}


class FakeToolServer:
    def __init__(self, address_file, reply):
        """Takes the file to write the server's address to, and a function that returns the worker's next reply."""
        self.address_file, self.reply, self.bodies, self.has_worker = address_file, reply, [], True

    def __enter__(self):
        outer, self._stopped = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                reply = outer._answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                if reply is HANG:
                    outer._stopped.wait(60)
                elif reply is not DROP:
                    with suppress(ConnectionError):
                        self.send_response(503 if reply is BUSY else 200)
                        self.end_headers()
                        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply, default=str).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(128)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.address_file.write_text(json.dumps({"controller_addr": self.url}))
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def _answer(self, path, body):
        if path == "/worker/worker_generate":
            self.bodies.append(body)
            return self.reply()
        address = {"address": f"{self.url}/worker" * self.has_worker}
        return {"/refresh_all_workers": None, "/list_models": {"models": ["Point"]}, "/get_worker_address": address}[
            path
        ]

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()
