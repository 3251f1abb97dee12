"""diffulex_bench's encoding of values for lm-eval's `model_args` string, which is split at commas."""

import base64
import json
from typing import Any

from raybench.errors import ConfigError

_PREFIX = "b64json:"


def encode_model_arg_value(value: Any) -> Any:
    """The value itself if it survives `model_args`, else `b64json:` and its JSON in base64."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str) and "," not in value and not value.startswith(_PREFIX):
        return value
    compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _PREFIX + base64.urlsafe_b64encode(compact.encode()).decode()


def decode_model_arg_value(value: Any) -> Any:
    """The reverse of `encode_model_arg_value`."""
    if not (isinstance(value, str) and value.startswith(_PREFIX)):
        return value
    try:
        return json.loads(base64.b64decode(value.removeprefix(_PREFIX), altchars=b"-_", validate=True).decode())
    except ValueError as error:
        raise ConfigError(f"{value!r} is not JSON in URL-safe base64 ({error}). Encode the value again.") from None
