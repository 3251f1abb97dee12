"""The `backend_args` of the server backend."""

from typing import Any

from raybench.config import schema
from raybench.engines.protocol import Options


class ServerOptions(Options):
    api_key_env: str = "OPENAI_API_KEY"
    extra_body: dict[str, Any] | None = None
    stream: bool = True
    retries: schema.Tries = 4
    request_timeout_s: schema.Positive = 600.0
    """The longest silence within one request."""
    ready_timeout_s: schema.Positive | None = None
    log_dir: str | None = None
