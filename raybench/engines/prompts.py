"""How a prompt's text is handed to a tokenizer."""

from raybench.engines.protocol import Request


def text_to_encode(request: Request, bos_token: str | None) -> tuple[str, bool]:
    """The text, and whether the tokenizer may add its special tokens.

    As in lm-eval, a prompt that begins with the opening token, as chat templates write it, gets no second one.
    """
    text = request.prompt.text
    if bos_token and text.startswith(bos_token):
        return text, False
    return (bos_token + text if bos_token and request.settings["add_bos_token"] else text), True
