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
    assert "accept_threshold" in backend.live_fields(settings)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = backend.start(settings, Seat(port=port))
    cases = [Settings(settings, accept_threshold=threshold) for threshold in (0.2, 0.9)]
    requests = [Request(10 * c + p.key, p, case) for c, case in enumerate(cases) for p in PROMPTS]

    together = answers_to(engine, requests)

    for answer in together:
        assert answer.error is None and answer.finish_reason in {EOS, *TRUNCATIONS}
        assert 0 <= answer.output_tokens <= len(answer.output_ids) <= settings["max_tokens"]
        assert answer.input_tokens > 0 and 0 <= answer.decode_nfe <= answer.nfe > 0
    assert sum(answer.nfe for answer in together[:3]) < sum(answer.nfe for answer in together[3:]), "live thresholds"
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
