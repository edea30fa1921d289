"""Formats sampled replies as OpenAI responses: one chat completion, or the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.rollout.endpoint.episode import Reply

MODEL = "policy"  # the model name that the endpoint reports


def completion(replies: Sequence[Reply], tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the OpenAI chat completion object for one request, with each reply as one of its choices."""
    choices = [
        {
            "index": index,
            "message": _message(reply),
            "logprobs": _logprobs(reply, tokenizer),
            "finish_reason": _finish_reason(reply),
        }
        for index, reply in enumerate(replies)
    ]
    prompt, sampled = len(replies[0].prompt.tokens), sum(reply.decoded.trained for reply in replies)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def chunks(whole: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """Yields a finished chat completion as OpenAI stream chunks.

    Each choice's whole message comes in one chunk, not token by token. `with_usage` adds a last chunk with the token
    counts.
    """
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in whole["choices"]:
        delta, place = dict(choice["message"]), {"index": choice["index"]}
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield head | {"choices": [place | {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}]}
        yield head | {"choices": [place | {"delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": whole["usage"]}


def _message(reply: Reply) -> dict[str, Any]:
    extras = reply.message.extras
    message: dict[str, Any] = {"role": "assistant", "content": reply.message.text, **extras}
    if "tool_calls" in extras:
        message["content"] = reply.message.text or None
        message["tool_calls"] = [
            # The call ids come from the seed, so they are the same when a resumed run repeats the episode.
            _call(f"call_{reply.seed.value:x}_{number}", call["function"])
            for number, call in enumerate(extras["tool_calls"])
        ]
    return message


def _call(call_id: str, function: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _finish_reason(reply: Reply) -> str:
    if reply.decoded.is_cut_off:
        return "length"
    return "tool_calls" if "tool_calls" in reply.message.extras else "stop"


def _logprobs(reply: Reply, tokenizer: Tokenizer) -> dict[str, Any] | None:
    if not reply.prompt.request.wants_logprobs:
        return None
    content = [
        {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(reply.token_ids.tolist(), reply.logprobs.tolist(), strict=True)
    ]
    return {"content": content}
