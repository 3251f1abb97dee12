"""What an actor does: it holds one engine on a thread of its own, and trades requests for answers.

The engine never waits for the driver, and the actor still answers while a step blocks.
"""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
from dataclasses import replace

from raybench.cluster.pool import EngineSpec, Order, Origin, Report
from raybench.cluster.timing import Load, measure
from raybench.engines.decoding import rule_watch
from raybench.engines.ports import free_port
from raybench.engines.protocol import Engine, Request, Seat
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing

VISIBLE_DEVICES = {"gpu": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_WAIT_S = 0.5
"""The longest that a finished sample stays in its actor."""


class EngineActor:
    def __init__(self, spec: EngineSpec, *, hide_devices: bool = False) -> None:
        if hide_devices:
            os.environ.update(dict.fromkeys(VISIBLE_DEVICES.values(), ""))
        self._spec = spec
        self._engine: Engine | None = None
        self._changed = threading.Condition()
        self._inbox: list[Request] = []
        self._load: Load | None = None
        self._report = Report()
        self._unanswered = self._appetite = 0
        self._announced = False
        self._closing = False
        self._thread = threading.Thread(target=self._main, name="raybench-engine", daemon=True)
        self._thread.start()

    def exchange(self, order: Order) -> Report:
        """Hand over work, and return what has finished: after a short wait, or as soon as the engine needs more."""
        with self._changed:
            self._appetite = order.appetite
            self._inbox += order.requests
            self._unanswered += len(order.requests)
            self._load = order.load or self._load
            self._changed.notify_all()
            self._changed.wait_for(self._has_news, _WAIT_S)
            report = self._report
            self._report = replace(report, answers=[], measurement=None, versions={})
            self._announced = report.origin is not None
        if self._engine is not None and report.error is None:
            try:
                rule_watch.look_at(self._thread.ident or 0)
                self._engine.check()
            except rule_watch.RuleStuck as stuck:
                report.error, report.stuck_rule = str(stuck), stuck.accept_rule
            except Exception:
                report.error = traceback.format_exc()
        return report

    def close(self, wait_s: float | None = None) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if self._engine is not None:
            self._thread.join(wait_s)

    def _has_news(self) -> bool:
        report = self._report
        is_hungry = bool(report.answers) and self._unanswered <= self._appetite
        return is_hungry or bool(report.error or report.measurement or (report.origin and not self._announced))

    def _main(self) -> None:
        try:
            self._engine = self._start()
            self._serve(self._engine)
        except BaseException as error:
            # What is missing may be a download that works the next time.
            is_final = isinstance(error, ConfigError | ImportError) and not isinstance(error, Missing)
            with self._changed:
                self._report.would_recur = is_final and self._engine is None
                self._report.error = traceback.format_exc()
                self._changed.notify_all()
        if self._engine is not None:
            with self._changed:
                self._changed.wait_for(lambda: self._closing)
            with contextlib.suppress(Exception):
                self._engine.close()

    def _start(self) -> Engine:
        settings, identity, seat = self._spec.settings, self._spec.identity, self._spec.seat
        backend = backend_type(settings["backend"])(identity.version)
        backend.check_device(seat.device)
        here = backend.identify(settings, download=True)
        if here != identity and not (here.is_blind or identity.is_blind):
            what = "weights" if here.version == identity.version else f"version of the {backend.name} backend"
            raise RuntimeError(f"{socket.gethostname()} does not have the {what} that the run began with.")
        engine = backend.start(settings, replace(seat, port=free_port()))
        keep_from_the_collector()
        variable = VISIBLE_DEVICES.get(seat.device)
        origin = Origin(socket.gethostname(), os.environ.get(variable) if variable else None, _device_model(seat))
        loaded = (sys.modules.get(name) for name in ("torch", "transformers", "torch_npu", "triton", "vllm"))
        with self._changed:
            self._report.origin = origin
            self._report.versions = {m.__name__: str(getattr(m, "__version__", "")) for m in loaded if m}
            self._report.versions |= engine.package_versions()
            self._changed.notify_all()
        return engine

    def _serve(self, engine: Engine) -> None:
        silent_s = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unanswered or self._load or self._closing)
                requests, self._inbox = self._inbox, []
                load, self._load = self._load, None
            if self._closing:
                return
            for request in requests:
                engine.submit(request)
            began_at = time.monotonic()
            measurement = measure(engine, load, self._beat) if load else None
            answers = [] if load else engine.step()
            self._beat()
            stats = replace(engine.stats())  # a copy, in case the engine goes on counting in its own
            # An audit gives no answers, and nothing else runs meanwhile.
            silent_s = 0.0 if answers or measurement else silent_s + time.monotonic() - began_at
            with self._changed:
                if stats.audit is not None and self._report.audit_s is None:
                    self._report.audit_s = silent_s
                self._report.stats = stats
                if answers or measurement:
                    self._unanswered -= len(answers)
                    self._report.answers += answers
                    self._report.measurement = measurement
                    self._changed.notify_all()

    def _beat(self) -> None:
        if self._closing:
            raise InterruptedError("the engine was closed")
        self._report.steps += 1


def keep_from_the_collector() -> None:
    """What is loaded by now stays to the end. Each full collection would walk it, and stall the engine meanwhile."""
    gc.collect()
    gc.freeze()


def _device_model(seat: Seat) -> str | None:
    if seat.device == "cpu":
        with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as file:
            return next(line for line in file if line.startswith("model name")).partition(":")[2].strip()
        return "cpu"
    # Only if the engine brought torch in: a server in a child process should not get a second context beside it.
    with contextlib.suppress(Exception):
        return str(getattr(sys.modules["torch"], "cuda" if seat.device == "gpu" else "npu").get_device_name(0))
    return None
