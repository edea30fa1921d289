"""The keys that make rollouts multi-turn."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_ext.config.section import Section


class Tools(Section):
    """What the policy may call or act in, and the limits on an episode."""

    use: list[str] = []
    """Built-in tools, or your own as `package.module:name` or `file.py:name`."""
    dialect: Literal["qwen", "openthinkimg"] = "qwen"
    """How the policy writes a call, and how it is answered."""
    describe: bool = True
    """List the tools in each prompt. Turn it off if your own system prompt does."""
    max_turns: PositiveInt = 6
    """Most turns that the policy takes in an episode."""
    max_turn_tokens: PositiveInt | None = None
    """Longest single turn. `rollout.max_new_tokens` bounds the whole episode."""
    timeout: PositiveFloat = 60
    """Seconds that one call, or one step of an environment, may take."""
    concurrency: PositiveInt = 64
    """Calls of one tool, or steps of the environment, at a time. For a built-in tool, in each worker."""
    workers: PositiveInt | None = None
    """Processes that run the built-in tools, spread over the nodes. By default 4 on each node with GPUs, else 1."""
    spread: bool = False
    """Run your own tools or environment in those too. Each process then has its own copy of their state."""
    server: str | None = None
    """An OpenThinkIMG controller: its URL, or a JSON file that holds `controller_addr`."""
    server_tools: list[str] = []
    """The server's tools to offer, such as `Point`."""
    server_concurrency: PositiveInt = 2
    """Calls of one of those that are sent at the same time. A worker serves one, and the wait there is timed."""
    server_retries: NonNegativeInt = 2
    """Further attempts, within `timeout`, when the server cannot be reached."""
    server_reply_mb: PositiveFloat = 32
    """Largest reply to accept, in MiB."""
    environment: str | None = None
    """In place of tools: a class with `reset` and `step`, or a NeMo-RL environment, as `file.py:Name`."""
    max_environments: PositiveInt = 8192
    """Most instances of it at a time, each with a thread. Further episodes wait after their first turn."""
    environment_options: dict[str, Any] = {}
    """Keyword arguments for its class. For NeMo-RL's, its config."""

    @property
    def is_on(self) -> bool:
        """Whether rollouts are multi-turn, through tools or an environment."""
        return bool(self.use or self.server_tools or self.environment)

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        if bool(self.server) != bool(self.server_tools):
            raise ValueError("server and server_tools go together")
        if self.environment and (self.use or self.server_tools):
            raise ValueError("an environment answers every turn itself, so it cannot be combined with tools")
        return self
