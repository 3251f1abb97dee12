"""Answers from real Diffulex: python torch_oracle.py JOBS.json ANSWERS.json, with the CPU harness on PYTHONPATH."""

import json
import logging
import os
import socket
import sys
from pathlib import Path

SAMPLING = ("max_tokens", "max_nfe", "max_repetition_run", "ignore_eos")
THRESHOLDS = ("add_block_threshold", "semi_complete_threshold", "accept_threshold", "token_stability_threshold")
LIVE = ("buffer_size", "max_model_len", "auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor")


def answers(model_path, engine_kwargs, work):
    from diffulex import Diffulex, SamplingParams
    from diffulex.config import DecodingThresholds

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fixed = {"tensor_parallel_size": 1, "enable_prefix_caching": False, "skip_warmup": True, "max_model_len": 256}
    engine = Diffulex(model_path, master_addr="127.0.0.1", master_port=port, **fixed, **engine_kwargs)
    for prompt, case in work:
        engine.config.decoding_thresholds = DecodingThresholds(**{name: case[name] for name in THRESHOLDS})
        for name in LIVE:
            setattr(engine.config, name, case[name])
        engine.add_request(prompt, SamplingParams(temperature=0.0, **{name: case[name] for name in SAMPLING}))
        while not engine.is_finished():
            (request,), _ = engine.step()
        yield list(request.truncated_response), request.nfe, request.completion_reason
    engine.exit()


if __name__ == "__main__":
    os.environ["DIFFULEX_REFERENCE_RMSNORM"] = "1"  # the usual norm overwrites the residual of a float32 model
    logging.disable(logging.WARNING)
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([list(answers(*job)) for job in jobs]))
