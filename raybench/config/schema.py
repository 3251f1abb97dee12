"""Every setting's name, type and default.

A case id hashes the settings that differ from these defaults. So a default never changes, and a new setting
gets a default that keeps the behaviour from before it existed.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


@dataclass
class Thresholds:
    """The keys of `decoding_thresholds`, which may also stand flat among the engine's."""

    add_block_threshold: Share = 0.1
    semi_complete_threshold: Share = 0.9
    accept_threshold: Share = 0.9
    remask_threshold: Share = 0.4
    token_stability_threshold: Share = 0.0
    edit_threshold: Share = 0.0


@dataclass
class BenchEngine:
    """The engine fields that diffulex_bench has defaults for. Diffulex is always handed these."""

    model_path: str
    tokenizer_path: str | None = None
    model_name: str = "dream"
    decoding_strategy: str = "d2f"
    sampling_mode: str = "naive"
    max_post_edit_steps: Natural = 16
    mask_token_id: Natural = 151666
    use_lora: bool = False
    lora_path: str = ""
    pre_merge_lora: bool = True
    tensor_parallel_size: Count = 1
    data_parallel_size: Count = 1
    expert_parallel_size: Count = 1
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    max_model_len: Count = 2048
    max_num_batched_tokens: Count = 4096
    max_num_reqs: Count = 128
    page_size: Count = 32
    enable_prefix_caching: bool = True
    kv_cache_layout: str = "unified"
    enforce_eager: bool = False
    enable_full_static_runner: bool = True
    prefill_cudagraph_max_len: Natural = 0
    enable_torch_compile: bool = True
    enable_cudagraph_torch_compile: bool = False
    torch_compile_mode: str = "reduce-overhead"
    auto_max_nfe_warmup_steps: Count = 8
    auto_max_nfe_tpf_floor: Positive = 1.0
    token_merge_mode: str = "dmax_topk"
    token_merge_top_k: Count = 1
    token_merge_renormalize: bool = True
    token_merge_weight: NonNegative = 1.0
    moe_dispatcher_backend: str = "standard"
    moe_gemm_impl: str = "triton"
    deepep_mode: str = "auto"
    deepep_num_max_dispatch_tokens_per_rank: Count = 256
    block_size: Count = 32
    buffer_size: Count = 4
    multi_block_prefix_full: bool = True
    # Diffulex's branches disagree on these two, so the installed engine's own default applies.
    attn_impl: str | None = None
    enable_prefill_cudagraph: bool | None = None


@dataclass
class DiffulexExtras:
    """The other fields of Diffulex's `Config`, which it is handed only when they are set."""

    tokenizer_vocab_size: Count | None = None
    eos: int = -1
    dmax_sampler_fast_path: bool = True
    dmax_force_prefill_active: bool = False
    enable_vectorized_sampler: bool = False
    enable_vectorized_sampler_compile: bool = False
    penalty_lambda: NonNegative = 0.0
    skip_warmup: bool = False
    master_addr: str = "localhost"
    master_port: Annotated[int, Field(ge=1, le=65535)] = 2333
    distributed_backend: str = "nccl"
    distributed_timeout_seconds: Count = 600
    shm_name: str = "diffulex_shm"
    device_start: Natural = 0
    device_ids: list[Natural] | None = None
    enable_vllm_layers: bool = True
    num_pages: int = -1
    k_cache_hdim_split_factor_x: Count = 8
    # Left at Diffulex's default, these yield to the checkpoint's generation_config.json.
    diffusion_gemma_max_denoising_steps: Count = 48
    diffusion_gemma_stability_threshold: Natural = 2
    diffusion_gemma_t_min: float = 0.0
    diffusion_gemma_t_max: float = 1.0
    diffusion_gemma_confidence_threshold: float = 0.1
    diffusion_gemma_entropy_bound: float = 1.0
    fdv2_use_block_cache: bool = True
    profiler_config: dict[str, Any] | None = None


@dataclass
class OwnEngine:
    """Engine fields that diffulex_bench does not have."""

    backend: str = "diffulex"
    backend_args: dict[str, Any] = field(default_factory=dict)
    serve_cmd: list[str | int | float] | None = None
    serve_args: dict[str, Any] = field(default_factory=dict)
    envs: dict[str, Any] = field(default_factory=dict)
    base_url: str | None = None
    deployment: dict[str, Any] | None = None
    """The commands of a server that is started by others, for the nightly export."""


@dataclass
class BenchEval:
    dataset_name: str | list[str] = "gsm8k_diffulex"
    dataset_split: str = "test"
    dataset_limit: Count | Annotated[float, Field(gt=0, lt=1)] | None = None
    include_path: str | None = None
    dataset_data_files: str | list[str] | dict[str, str | list[str]] | None = None
    temperature: NonNegative = 0.0
    max_tokens: Count = 256
    max_nfe: Count | None = None
    max_repetition_run: Count | None = None
    ignore_eos: bool = False
    add_bos_token: bool | None = None
    output_dir: str = "benchmark_results"
    use_run_subdirectory: bool = True
    save_results: bool = True
    use_tqdm: bool = True
    confirm_run_unsafe_code: bool = False


@dataclass
class OwnEval:
    """Eval fields that diffulex_bench does not have."""

    label: str | None = None
    task_args: dict[str, Any] = field(default_factory=dict)
    num_fewshot: Natural | None = None
    fewshot_seed: Natural = 1234
    fewshot_as_multiturn: bool = True
    apply_chat_template: bool = False
    system_instruction: str | None = None
    prefer_task_settings: bool = False
    exact_length: bool = False
    seed: Natural = 0
    score_timeout_s: Positive = 60.0
    timing: bool = False
    timing_rounds: Count = 3
    case_type: Literal["accuracy", "performance"] | None = None
    num_prompts: Count | None = None
    max_out_len: Count | None = None
    batch_size: Count | None = None
    request_rate: NonNegative | None = None
    baseline: NonNegative | None = None
    threshold: NonNegative | None = None
    job_name: str | None = None
    benchmark_name: str | None = None


@dataclass(frozen=True)
class Resources:
    """Where engines run, and how long to bear with them. None of it enters a case id."""

    device: Literal["auto", "cpu", "gpu", "npu"] = "auto"
    engines: Count | None = None
    device_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    accelerator_type: str | None = None
    devices_per_node: Count | None = None
    """The devices of the largest node that the autoscaler can add. Without it, only running nodes count."""
    placement_timeout_s: Positive = 900.0
    start_timeout_s: Positive = 1800.0
    hang_timeout_s: Positive = 600.0
    max_retries: Natural = 3
    scorers: Count | None = None
