"""A fake LLM judge for tests: a loopback server with OpenAI's chat completions API, which can be told to misbehave."""

import json
import math
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def material_of(request):
    content = request["messages"][-1]["content"]
    return json.loads(content if isinstance(content, str) else content[-1]["text"])


def fair_score(answer):
    return zlib.crc32(str(answer).encode()) % 11


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._send(*((200, {"data": []}) if self._has_the_key() else self._refusal()))

    def do_POST(self):
        judge, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with judge.lock:
            judge.requests.append(request)
            judge.keys.add(self.headers["Authorization"])
            fault, judge.busy = judge.fault(len(judge.requests), request), judge.busy + 1
            judge.most_busy, wait = max(judge.most_busy, judge.busy), judge.seconds_over_quota()
        time.sleep(judge.stall if fault == "slow" else judge.delay)
        with judge.lock:
            judge.busy -= 1
        text = json.dumps({"reason": "So.", "scores": list(map(fair_score, material_of(request)["answers"]))})
        message = {"role": "assistant", "content": {"garbled": "Ten!", "declined": None}.get(fault, text)}
        reply = {"choices": [{"index": 0, "message": message, "finish_reason": "length" if fault == "cut" else "stop"}]}
        if not self._has_the_key():
            self._send(*self._refusal())
        elif wait:
            self._send(429, {"error": {"message": "Too many."}}, wait)
        elif isinstance(fault, int):
            self._send(fault, {"error": {"message": "No."}})
        elif fault != "dropped":
            self._send(200, "<html>" if fault == "page" else reply)

    def _has_the_key(self):
        return self.server.key is None or self.headers["Authorization"] == f"Bearer {self.server.key}"

    def _refusal(self):
        return 401, {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}}

    def _send(self, status, body, retry_after=None):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(content)))
        if retry_after:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(content)


class JudgeServer(ThreadingHTTPServer):
    """A fake LLM judge that serves on loopback in a `with` block, scores answers by a hash and records requests.

    `fault` is called with each request's number and body. It returns None for a normal reply, an HTTP error status, or
    the name of a misbehaviour: "slow", "garbled", "declined", "cut", "dropped" or "page". `quota` is a number of
    requests and the seconds in which they are allowed; further ones get status 429 with Retry-After.
    """

    request_queue_size = 128

    def __init__(self, fault=lambda number, request: None, key=None, delay=0.0, stall=2.0, quota=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault, self.key, self.delay, self.stall = fault, key, delay, stall
        self.requests, self.keys, self.lock, self.busy, self.most_busy = [], set(), threading.Lock(), 0, 0
        self._quota, self._window_end, self._used = quota, 0.0, 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def seconds_over_quota(self):
        """Counts a request against the quota, and returns how long its sender must wait, or 0 if it is allowed."""
        if self._quota is None:
            return 0
        if (now := time.monotonic()) >= self._window_end:
            self._window_end, self._used = now + self._quota[1], 0
        self._used += 1
        return math.ceil(self._window_end - now) if self._used > self._quota[0] else 0

    def handle_error(self, *_):
        """Ignores errors in handling a request, which arise when a client has timed out and closed its connection."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
