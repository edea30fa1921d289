"""The keys of the server that agents talk to."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from nemo_ext.config.section import Section


class EndpointSettings(Section):
    """Where the policy's chat completions are served, for `rollout.agent` and for `Learner`."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any other lets other machines in, over plain HTTP."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """0 takes a free one."""
    max_request_mb: PositiveFloat = 64
    """Largest request, in MiB, with its images in base64."""
