"""Configs in diffulex_bench's format, and sweeps over them."""

from raybench.config.classes import BenchmarkConfig, EngineConfig, EvalConfig
from raybench.config.codec import decode_model_arg_value, encode_model_arg_value

__all__ = ["BenchmarkConfig", "EngineConfig", "EvalConfig", "decode_model_arg_value", "encode_model_arg_value"]
