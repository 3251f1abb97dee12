"""Diffulex with no raybench: a fresh engine for each case, and each prompt alone. Reads and writes JSON files."""

import json
import logging
import os
import socket
import sys
from pathlib import Path


def main(source, target):
    from diffulex import Diffulex, SamplingParams

    os.environ["DIFFULEX_REFERENCE_RMSNORM"] = "1"  # the usual norm overwrites the residual of a float32 model
    logging.disable(logging.WARNING)
    answers = {}
    for case in json.loads(Path(source).read_text()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        alone = {"tensor_parallel_size": 1, "data_parallel_size": 1, "num_pages": -1, "enable_prefix_caching": False}
        engine = Diffulex(case["model_path"], **case["engine_kwargs"] | alone | {"master_port": port})
        answers[case["case_id"]] = own = []
        for prompt in case["prompts"]:
            engine.scheduler.kv_cache_manager.hash_to_page_id.clear()
            (made,) = engine.generate([prompt], SamplingParams(**case["sampling"])).trajectories
            own.append([made.token_ids, len(made.trajectory), made.completion_reason])
        engine.exit()
    Path(target).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
