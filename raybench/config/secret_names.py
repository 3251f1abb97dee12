"""What the name of a variable, a flag or a key says about its value."""

import re
from functools import cache

_ISSUERS = (
    "api|access|auth|bearer|session|refresh|client|sas|hf|hub|huggingface|modelscope|ms|sdk|openai|anthropic|gemini"
    "|azure|aws|github|gh|gitlab|wandb|mlflow|tracking|judge|account|subscription|license"
)
_CREDENTIAL = re.compile(
    rf"(^|_)(({_ISSUERS})_?(keys?|token|secret)|(secret|private)_?key|password|passwd|passphrase|credentials?"
    r"|authorization|cookie)(_|$)|_pwd(_|$)|(^|_)(auth|pat|ak|sk)(_\d+)?$|^(token|secret|pass)$|(db|redis|proxy|user)_pass$"
)
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(file|path|dir|env|url|name|header|mode|type|length|len|count|limit|budget|ttl|size|token_ids?)$"
)
_DOUBTFUL = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    r"|(^|_)(key|keys|auth|pass|pat|ak|sk|sig|signature)(_\d+)?$|(token|apikey|password|secret)(_\d+)?$"
    r"|(^|_)(key|token)_(prod|production|staging|dev|test|read|write|ro|rw|backup)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(bos|eos|pad|unk|mask|stop|max|per|first)_token$")
_SHAPES_ANSWERS = re.compile(r"watermark|seed|hash|salt|prompt|template|instruction|messages|xargs|custom_params")


def _spellings(name: str) -> set[str]:
    """In lower case, with `_` between words. `secretKey` is two words, and `PassWord` may be one."""
    parted = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return {re.sub(r"[-.]", "_", each.lower()).strip("_") for each in (name, parted)}


@cache
def is_credential(name: str) -> bool:
    """Whether the value only opens a door, so that another one gives the same answers."""
    spellings = _spellings(name)
    return any(map(_CREDENTIAL.search, spellings)) and not any(map(_ABOUT_A_CREDENTIAL.search, spellings))


@cache
def is_secret(name: str) -> bool:
    """Whether it may be a secret. By whole words, so that TOKENIZERS_PARALLELISM and --max-num-tokens are not."""
    spellings = _spellings(name)
    is_doubtful = any(map(_DOUBTFUL.search, spellings)) and not any(map(_OF_A_TOKENIZER.search, spellings))
    return is_doubtful or is_credential(name)


@cache
def shapes_answers(name: str) -> bool:
    """Whether all that stands under this name can change an answer, even a key or a password."""
    return bool(_SHAPES_ANSWERS.search(re.sub(r"[-.]", "_", name.lower())))
