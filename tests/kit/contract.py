"""What the runner relies on in any engine: python -m tests.kit.contract SETTINGS_JSON"""

import json
import socket
import sys

from raybench.config.settings import Settings
from raybench.engines import Request, Seat
from raybench.engines.registry import backend_type
from raybench.records import EOS, TRUNCATIONS, Prompt

PROMPTS = [Prompt(number, text) for number, text in enumerate(["Hi there", "What is 2 + 2?", "Sixteen letters."])]


def answers_to(engine, requests):
    for request in requests:
        engine.submit(request)
    answers = []
    while len(answers) < len(requests):
        answers += engine.step()
    assert sorted(answer.request_id for answer in answers) == [request.id for request in requests], "each just once"
    return sorted(answers, key=lambda answer: answer.request_id)


def essence(answers):
    return [(answer.text, answer.output_ids, answer.nfe, answer.finish_reason) for answer in answers]


def check(written):
    settings = Settings(written)
    backend = backend_type(settings["backend"])()
    backend.check(settings)
    assert backend.identify(settings, download=False) == backend.identify(settings, download=False)
    # A server decodes out of sight: it takes no thresholds, and tells neither token ids nor forwards.
    decodes_here = settings["backend"] != "server"
    assert ("accept_threshold" in backend.live_fields(settings)) == decodes_here
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = backend.start(settings, Seat(port=port))
    changes = [{"accept_threshold": 0.2}, {"accept_threshold": 0.9}] if decodes_here else [{"max_tokens": 2}, {}]
    cases = [Settings(settings | change) for change in changes]
    requests = [Request(10 * c + p.key, p, case) for c, case in enumerate(cases) for p in PROMPTS]

    together = answers_to(engine, requests)

    for answer in together:
        assert answer.error is None and answer.finish_reason in {EOS, *TRUNCATIONS}
        assert answer.input_tokens > 0 and 0 <= answer.output_tokens <= settings["max_tokens"]
        if decodes_here:
            assert answer.output_tokens <= len(answer.output_ids) <= settings["max_tokens"]
            assert 0 <= answer.decode_nfe <= answer.nfe > 0
    work = [answer.nfe if decodes_here else answer.output_tokens for answer in together]
    assert sum(work[:3]) < sum(work[3:]), "each request runs under its own settings"
    engine.reset()
    alone = [answers_to(engine, [request])[0] for request in reversed(requests)][::-1]
    assert essence(alone) == essence(together), "neither batch mates nor earlier requests matter"

    huge = Request(99, Prompt(9, "word " * settings["max_model_len"]), settings)
    served, refused = answers_to(engine, [requests[0], huge])
    assert refused.permanent and "too long" in refused.error and essence([served]) == essence(together[:1])
    engine.check()
    engine.close()


if __name__ == "__main__":
    check(json.loads(sys.argv[1]))
