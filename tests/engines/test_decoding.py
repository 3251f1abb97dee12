"""The decoder with an executor that has no model, and that checks what it is asked to do."""

import itertools
import math
import random
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from raybench.config.settings import Settings
from raybench.engines import Request
from raybench.engines.decoding.block_walk import BlockWalk
from raybench.engines.decoding.decoder import Decoder, Executor
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.replica import Limits, NotForTheTree
from raybench.engines.decoding.scores import Scores
from raybench.records import Prompt

CONVENTIONS = Conventions(mask=0, eos=1)
CASES = [
    Settings(block_size=4, max_tokens=28, max_nfe=99, accept_threshold=accept, buffer_size=buffer)
    for accept, buffer in itertools.product((0.3, 0.6, 0.9), (1, 3))
]


class Hashing(Executor):
    """A block's scores are drawn from the tokens that it sees."""

    def __init__(self, replicas=1, **limits):
        self.limits = Limits(**{"batch_nodes": 64, "batch_rows": 999, "spare_rows": math.inf} | limits)
        self.replicas = replicas
        self.rows = [0] * replicas
        self.computed = []

    def run(self, batches):
        for replica, batch in enumerate(batches):
            for node in batch:
                assert node.cache is None and all(each.cache == replica for each in list(node.lineage())[1:])
                seen = tuple(each.tokens for each in node.lineage())
                luck = random.Random(repr(seen))
                node.cache = replica
                node.scores = Scores([luck.randint(1, 40) for _ in node.masks], [luck.random() for _ in node.masks])
                self.computed.append(seen)
                self.rows[replica] += len(node.tokens)
                assert self.rows[replica] <= self.limits.cache_rows

    def release(self, node):
        self.rows[node.cache] -= len(node.tokens)


def decode(executor, prompts, *, shares=True, drop_every=0):
    decoder, outcomes = Decoder(executor), {}
    for number, (prompt, settings) in enumerate(itertools.product(prompts, CASES)):
        request = Request(number, Prompt(0, ""), settings)
        policy = Policy.of(request, CONVENTIONS)
        decoder.submit(BlockWalk(request, prompt, policy, CONVENTIONS, shares=shares, max_length=99))
    for step in itertools.count(1):
        outcomes |= {walk.request.id: outcome for walk, outcome in decoder.step()}
        if not decoder.unfinished:
            assert not any(executor.rows), "a finished document keeps no cache"
            return [outcomes[number] for number in sorted(outcomes)]
        if drop_every and step % drop_every == 0:
            decoder.drop_cache()


def essence(outcomes):
    return [(outcome.output_ids, outcome.nfe, outcome.finish_reason) for outcome in outcomes]


PROMPTS = st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=9), min_size=1, max_size=3)


@given(PROMPTS, st.integers(1, 3), st.integers(1, 9), st.integers(40, 200), st.integers(0, 5))
def test_no_limit_on_batches_or_the_cache_changes_an_answer(prompts, replicas, nodes, cache_rows, drop_every):
    tight = Hashing(replicas, batch_nodes=nodes, cache_rows=cache_rows, spare_rows=cache_rows / 2)

    assert essence(decode(tight, prompts, drop_every=drop_every)) == essence(decode(Hashing(), prompts, shares=False))


@given(PROMPTS, st.integers(1, 9))
def test_each_distinct_block_is_computed_once(prompts, nodes):
    shared, alone = Hashing(batch_nodes=nodes), Hashing()

    decode(shared, prompts), decode(alone, prompts, shares=False)

    assert len(shared.computed) == len(set(shared.computed)) <= len(set(alone.computed)) < len(alone.computed)


def test_a_walk_that_the_cache_cannot_hold_fails_alone():
    outcomes = decode(Hashing(cache_rows=32, spare_rows=16), [[5] * 40, [5]])

    assert [isinstance(outcome, NotForTheTree) for outcome in outcomes] == [True] * 6 + [False] * 6


def test_the_decoder_imports_no_torch():
    code = "import sys, raybench.engines.decoding.{0}; assert 'torch' not in sys.modules"
    modules = ", raybench.engines.decoding.".join(["decoder", "block_walk", "masked_walk"])

    assert subprocess.run([sys.executable, "-c", code.format(modules)]).returncode == 0
