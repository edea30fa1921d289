"""The recipe's `tools` section, which makes episodes multi-turn through tools or an environment."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_ext.config.section import Section


class Tools(Section):
    """The recipe's `tools` section: the tools or the environment that the policy uses, and the limits on an episode."""

    use: list[str] = []
    """The tools that the model may call: names of built-in tools, or your own as `package.module:name` or
    `file.py:name`."""
    dialect: Literal["qwen", "openthinkimg"] = "qwen"
    """The syntax in which the model writes tool calls and receives their results."""
    describe: bool = True
    """Whether to add descriptions of the tools to each prompt. Turn this off if your own system prompt describes
    them."""
    max_turns: PositiveInt = 6
    """The most turns that the model takes in one episode."""
    max_turn_tokens: PositiveInt | None = None
    """The most tokens that the model samples in one turn. `rollout.max_new_tokens` limits the whole episode."""
    timeout: PositiveFloat = 60
    """The timeout in seconds for one tool call, or one step of an environment."""
    concurrency: PositiveInt = 64
    """The most calls of one tool, or steps of the environment, that run at a time. For a built-in tool, the limit
    applies to each tool worker."""
    workers: PositiveInt | None = None
    """The number of worker processes that run the built-in tools, spread over the nodes. The default is 4 for each node
    in a run with GPUs, and otherwise 1."""
    spread: bool = False
    """Whether your own tools or environment also run across the tool workers, instead of in one process. Each process
    then has its own copy of their state."""
    server: str | None = None
    """The controller of an OpenThinkIMG tool server: its URL, or a JSON file that holds `controller_addr`."""
    server_tools: list[str] = []
    """The tools on `tools.server` to offer to the model, such as `Point`."""
    server_concurrency: PositiveInt = 2
    """The most calls of one server tool that are sent at a time. A server's worker handles one call at a time, and
    waiting there counts towards `tools.timeout`."""
    server_retries: NonNegativeInt = 2
    """How many times a call is retried, within `tools.timeout`, when the tool server cannot be reached."""
    server_reply_mb: PositiveFloat = 32
    """The largest reply to accept from the tool server, in MiB."""
    environment: str | None = None
    """An environment that responds to every turn of the model, in place of tools, as `file.py:Name`. It is a class with
    `reset` and `step`, or a NeMo-RL environment."""
    max_environments: PositiveInt = 8192
    """The most instances of the environment that are open at a time, each with its own thread. Further episodes wait
    after their first turn."""
    environment_options: dict[str, Any] = {}
    """Keyword arguments for the class in `tools.environment`. For a NeMo-RL environment, this is its config."""

    @property
    def is_on(self) -> bool:
        """Whether the recipe has any tool or an environment, which makes its episodes multi-turn."""
        return bool(self.use or self.server_tools or self.environment)

    @model_validator(mode="after")
    def _check_compatible_keys(self) -> Self:
        if bool(self.server) != bool(self.server_tools):
            raise ValueError("server and server_tools go together")
        if self.environment and (self.use or self.server_tools):
            raise ValueError("an environment answers every turn itself, so it cannot be combined with tools")
        return self
