"""A client for OpenThinkIMG's tool server, in which a controller gives the address of a worker for each tool."""

import base64
import io
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from PIL.Image import Image as Picture

from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.core.failures import Outage
from nemo_ext.data.image_files import decode_image
from nemo_ext.envs.tools.interface import RawContent, ToolFailure

_DESCRIPTIONS = {
    "ocr": "Read the text in the image.",
    "point": "Find the point that param describes. Its x and y run from 0 to 100.",
    "zoominsubfigure": "Cut out the subfigure that param describes.",
    "segmentregionaroundpoint": 'Outline the region around a point. param is like x="21.5" y="28.5", from 0 to 100.',
    "drawhorizontallinebyy": "Draw a line across the image. param is like y=28.5, from 0 to 100.",
    "drawverticallinebyx": "Draw a line down the image. param is like x=21.5, from 0 to 100.",
}
# Workers often report a failure only in `text`. This must not match text read from a chart, such as "Error rate".
_FAILED = re.compile(
    r"\W*(\w*(error|exception)\s*(:|$)|error (when|while|in|during|occurred)\b|an error occurred|network error"
    r"|traceback \(most|failed to\b|cuda out of memory)",
    re.IGNORECASE,
)
_NOTHING_FOUND = re.compile(r"\W*no valid\b", re.IGNORECASE)
_PAUSE_SECONDS = 0.25


class _Unavailable(Exception):
    """Raised when the tool server cannot be reached or cannot serve a request for now, so that a retry may succeed."""


class ToolServer:
    """An HTTP client that offers the tools of an OpenThinkIMG tool server as plain Python functions.

    It ignores any proxy that environment variables set.
    """

    def __init__(self, settings: Tools) -> None:
        self._settings = settings
        # A proxy from the environment is for the internet, and this server is inside the cluster.
        limits, headers = httpx.Limits(max_connections=None), {"Accept-Encoding": "identity"}
        self._client = httpx.Client(trust_env=False, limits=limits, headers=headers)

    def check(self) -> None:
        """Raises UserError unless the tool server responds and offers every tool in `tools.server_tools`."""
        try:
            self._post(self._controller(), "refresh_all_workers", {}, self._settings.timeout)
            offered = self._post(self._controller(), "list_models", {}, self._settings.timeout).get("models") or []
        except (_Unavailable, ToolFailure) as error:
            raise UserError(f"cannot use tools.server={self._settings.server}: {error}") from None
        if missing := [name for name in self._settings.server_tools if name not in offered]:
            raise UserError(f"the tool server has no {missing[0]}; it offers {', '.join(map(str, offered)) or 'none'}")

    def tool(self, name: str) -> Callable[..., RawContent | str]:
        """Returns a tool function that sends an image and one text parameter to the server's tool called `name`."""

        def call(image: Picture, param: str = "") -> RawContent | str:
            file = io.BytesIO()
            image.save(file, "PNG", compress_level=1)
            body = {"image": base64.b64encode(file.getvalue()).decode(), "param": param}
            content = _content(self._generate(name, body))
            # OpenThinkIMG shows the newest image again with a result that has none of its own.
            return [content, image] if isinstance(content, str) and self._settings.dialect != "qwen" else content

        call.__doc__ = _DESCRIPTIONS.get(name.lower(), f"Apply {name} to the image.")
        return call

    def _generate(self, name: str, body: dict[str, str]) -> dict[str, Any]:
        """Sends a request to the OpenThinkIMG server's worker for the named tool, with retries, and returns its JSON
        reply.

        The worker's address is looked up for each attempt, because it may change when the worker restarts.
        """
        attempts, deadline = 1 + self._settings.server_retries, time.monotonic() + self._settings.timeout
        seconds = self._settings.timeout / attempts
        for attempt in range(attempts):
            time.sleep(min(_PAUSE_SECONDS * attempt**2, seconds))
            try:
                address = self._post(self._controller(), "get_worker_address", {"model": name}, seconds).get("address")
                if not address:
                    raise _Unavailable(f"no worker offers {name}")
                return self._post(str(address), "worker_generate", body, max(deadline - time.monotonic(), 0))
            except _Unavailable as error:
                last = error
                if time.monotonic() >= deadline:
                    break
        raise Outage(str(last))

    def _controller(self) -> str:
        """Returns the URL of the tool server's controller, from `tools.server` itself or from the JSON file that it
        names.

        The file is read each time, because a controller that restarts writes its new address there.
        """
        given = self._settings.server or ""
        if given.startswith(("http://", "https://")):
            return given
        try:
            return str(json.loads(Path(given).expanduser().read_bytes())["controller_addr"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise _Unavailable("its address is neither an http URL nor a JSON file with controller_addr") from error

    def _post(self, address: str, path: str, body: dict[str, str], seconds: float) -> dict[str, Any]:
        """Posts JSON to the tool server and returns the JSON object in its reply.

        Raises `_Unavailable` if a retry may help, and `ToolFailure` for a reply that is too large or is not an object.
        """
        reply, limit = bytearray(), self._settings.server_reply_mb
        try:
            with self._client.stream("POST", f"{address.rstrip('/')}/{path}", json=body, timeout=seconds) as response:
                if not response.is_success:
                    raise _Unavailable(f"the tool server answered with status {response.status_code}")
                for chunk in response.iter_raw():
                    reply += chunk
                    if len(reply) > limit * 2**20:
                        raise ToolFailure("exception", f"the tool server's reply is larger than {limit:g} MiB")
            parsed = json.loads(reply.rstrip(b"\0") or b"null") or {}
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _Unavailable(f"the tool server did not answer ({type(error).__name__})") from error
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            raise ToolFailure("exception", "the tool server's reply is not a JSON object")
        return parsed


def _content(reply: dict[str, Any]) -> RawContent | str:
    """Extracts the text and images from the reply of an OpenThinkIMG tool server.

    Raises `ToolFailure` if the reply is an error or unusable.
    """
    text, images = reply.get("text") or "", reply.get("edited_image") or []
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    if _NOTHING_FOUND.match(text):  # the tool works, so this must not count towards an outage
        raise ToolFailure("bad_arguments", f"{text:.300}")
    if reply.get("error_code") not in (0, "0", None) or _FAILED.match(text):
        raise ToolFailure("exception", f"{text:.300}" or f"the tool failed with code {reply['error_code']!s:.20}")
    try:
        encoded = [image.rpartition(",")[2] for image in (images if isinstance(images, list) else [images]) if image]
        pictures = [decode_image(base64.b64decode(image)) for image in encoded]
    except (AttributeError, ValueError, UserError):
        raise ToolFailure("exception", "the tool server's image cannot be read") from None
    if not text and not pictures:
        raise ToolFailure("exception", "the tool server's reply is empty")
    return [*filter(None, [text]), *pictures] if pictures else text
