"""Every setting's name, type, default and roles. Those of a server are in `serving.py`.

A case id hashes the settings that differ from these defaults. So a default never changes, and a new setting
gets a default that keeps the behaviour from before it existed.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import Field


class Role(Enum):
    """How a setting departs from the rule for its section.

    By that rule every setting enters a case's id. An engine setting can change answers, and needs an engine of its
    own unless the backend calls it live. An eval setting does neither.
    """

    OUTSIDE_ID = auto()
    """No part of a case's id."""
    ALLOTTED = auto()
    """Chosen for each engine by raybench, whatever the file says. It is outside the id, and changes no answer."""
    CAPACITY = auto()
    """Says how much an engine holds or how it starts, and changes no answer."""
    KERNEL = auto()
    """Chooses among Diffulex's implementations of the same arithmetic. No other backend has it."""
    WEIGHTS = auto()
    """A folder or a hub id. Its content decides the answers, and its name does not."""
    PER_REQUEST = auto()
    """An eval setting that reaches the engine with each request, and so can change answers."""
    SAMPLING = auto()
    """The same, and an argument of Diffulex's `SamplingParams`."""
    SHAPES_TASK = auto()
    """Changes a task's documents, its prompts or its scores."""
    PATH = auto()
    """Names files, relative to the file in which it is written."""
    LOAD = auto()
    """Makes a case a performance case."""
    TARGET = auto()
    """One half of what a case is held against."""


Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**63 - 1)]
Width = Annotated[int, Field(ge=1, le=65_536)]
"""A count of things that exist side by side: devices, processes, or the tokens of a block."""
Length = Annotated[int, Field(ge=1, le=10_000_000)]
"""A count of tokens or of requests."""
Tries = Annotated[int, Field(ge=0, le=10_000)]
Text = Annotated[str, Field(min_length=1)]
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

    model_path: Annotated[str, Role.WEIGHTS]
    tokenizer_path: Annotated[str | None, Role.WEIGHTS] = None
    model_name: str = "dream"
    decoding_strategy: str = "d2f"
    sampling_mode: str = "naive"
    max_post_edit_steps: Natural = 16
    mask_token_id: Natural = 151666
    use_lora: bool = False
    lora_path: Annotated[str, Role.WEIGHTS] = ""
    pre_merge_lora: Annotated[bool, Role.KERNEL] = True
    tensor_parallel_size: Width = 1
    data_parallel_size: Width = 1
    expert_parallel_size: Width = 1
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), Role.CAPACITY] = 0.9
    max_model_len: Count = 2048
    max_num_batched_tokens: Annotated[Count, Role.CAPACITY] = 4096
    max_num_reqs: Annotated[Length, Role.CAPACITY] = 128
    page_size: Annotated[Width, Role.KERNEL] = 32
    enable_prefix_caching: Annotated[bool, Role.CAPACITY] = True
    kv_cache_layout: Annotated[str, Role.KERNEL] = "unified"
    enforce_eager: Annotated[bool, Role.KERNEL] = False
    enable_full_static_runner: Annotated[bool, Role.KERNEL] = True
    prefill_cudagraph_max_len: Annotated[Natural, Role.KERNEL] = 0
    enable_torch_compile: Annotated[bool, Role.KERNEL] = True
    enable_cudagraph_torch_compile: Annotated[bool, Role.KERNEL] = False
    torch_compile_mode: Annotated[str, Role.KERNEL] = "reduce-overhead"
    auto_max_nfe_warmup_steps: Count = 8
    auto_max_nfe_tpf_floor: Positive = 1.0
    token_merge_mode: str = "dmax_topk"
    token_merge_top_k: Count = 1
    token_merge_renormalize: bool = True
    token_merge_weight: NonNegative = 1.0
    moe_dispatcher_backend: Annotated[str, Role.KERNEL] = "standard"
    moe_gemm_impl: Annotated[str, Role.KERNEL] = "triton"
    deepep_mode: Annotated[str, Role.KERNEL] = "auto"
    deepep_num_max_dispatch_tokens_per_rank: Annotated[Count, Role.KERNEL] = 256
    block_size: Width = 32
    buffer_size: Width = 4
    multi_block_prefix_full: bool = True
    # Diffulex's branches disagree on these two, so the installed engine's own default applies.
    attn_impl: Annotated[str | None, Role.KERNEL] = None
    enable_prefill_cudagraph: Annotated[bool | None, Role.KERNEL] = None


@dataclass
class DiffulexExtras:
    """The other fields of Diffulex's `Config`, which it is handed only when they are set."""

    tokenizer_vocab_size: Count | None = None
    eos: int = -1
    dmax_sampler_fast_path: Annotated[bool, Role.KERNEL] = True
    dmax_force_prefill_active: bool = False
    enable_vectorized_sampler: Annotated[bool, Role.KERNEL] = False
    enable_vectorized_sampler_compile: Annotated[bool, Role.KERNEL] = False
    penalty_lambda: NonNegative = 0.0
    skip_warmup: Annotated[bool, Role.CAPACITY] = False
    master_addr: Annotated[str, Role.ALLOTTED] = "localhost"
    master_port: Annotated[int, Field(ge=1, le=65535), Role.ALLOTTED] = 2333
    distributed_backend: Annotated[str, Role.KERNEL] = "nccl"
    distributed_timeout_seconds: Annotated[Count, Role.CAPACITY] = 600
    shm_name: Annotated[str, Role.ALLOTTED] = "diffulex_shm"
    device_start: Annotated[Natural, Role.ALLOTTED] = 0
    device_ids: Annotated[list[Natural] | None, Role.ALLOTTED] = None
    enable_vllm_layers: Annotated[bool, Role.KERNEL] = True
    num_pages: Annotated[int, Role.CAPACITY] = -1
    k_cache_hdim_split_factor_x: Annotated[Count, Role.KERNEL] = 8
    # Left at Diffulex's default, these yield to the checkpoint's generation_config.json.
    diffusion_gemma_max_denoising_steps: Count = 48
    diffusion_gemma_stability_threshold: Natural = 2
    diffusion_gemma_t_min: float = 0.0
    diffusion_gemma_t_max: float = 1.0
    diffusion_gemma_confidence_threshold: float = 0.1
    diffusion_gemma_entropy_bound: float = 1.0
    fdv2_use_block_cache: bool = True
    profiler_config: Annotated[dict[str, Any] | None, Role.CAPACITY] = None


@dataclass
class OwnEngine:
    """Engine fields that diffulex_bench does not have."""

    backend: str = "diffulex"
    backend_args: dict[str, Any] = field(default_factory=dict)
    accept_rule: Text = "threshold"
    """A built-in name, or `FILE.py:function`."""
    rule_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class BenchEval:
    # A case has one task, which its id takes in place of this.
    dataset_name: Annotated[str | list[str], Role.OUTSIDE_ID] = "gsm8k_diffulex"
    dataset_split: Annotated[str, Role.SHAPES_TASK] = "test"
    dataset_limit: Annotated[Count | Annotated[float, Field(gt=0, lt=1)] | None, Role.OUTSIDE_ID] = None
    include_path: Annotated[str | None, Role.PATH, Role.SHAPES_TASK] = None
    dataset_data_files: Annotated[str | list[str] | dict[str, str | list[str]] | None, Role.PATH, Role.SHAPES_TASK] = (
        None
    )
    temperature: Annotated[NonNegative, Role.SAMPLING] = 0.0
    max_tokens: Annotated[Length, Role.SAMPLING] = 256
    max_nfe: Annotated[Count | None, Role.SAMPLING] = None
    max_repetition_run: Annotated[Count | None, Role.SAMPLING] = None
    ignore_eos: Annotated[bool, Role.SAMPLING] = False
    add_bos_token: Annotated[bool | None, Role.PER_REQUEST] = None
    output_dir: Annotated[str, Role.PATH, Role.OUTSIDE_ID] = "benchmark_results"
    use_run_subdirectory: Annotated[bool, Role.OUTSIDE_ID] = True
    save_results: Annotated[bool, Role.OUTSIDE_ID] = True
    use_tqdm: Annotated[bool, Role.OUTSIDE_ID] = True
    confirm_run_unsafe_code: Annotated[bool, Role.OUTSIDE_ID] = False


@dataclass
class OwnEval:
    """Eval fields that diffulex_bench does not have."""

    label: Annotated[str | None, Role.OUTSIDE_ID] = None
    task_args: Annotated[dict[str, Any], Role.SHAPES_TASK] = field(default_factory=dict)
    num_fewshot: Annotated[Annotated[int, Field(ge=0, le=10_000)] | None, Role.SHAPES_TASK] = None
    fewshot_seed: Annotated[Natural, Role.SHAPES_TASK] = 1234
    fewshot_as_multiturn: Annotated[bool, Role.SHAPES_TASK] = True
    apply_chat_template: Annotated[bool, Role.SHAPES_TASK] = False
    system_instruction: Annotated[str | None, Role.SHAPES_TASK] = None
    chat_template_args: Annotated[dict[str, Any] | None, Role.SHAPES_TASK] = None
    enable_thinking: Annotated[bool | None, Role.SHAPES_TASK] = None
    until: Annotated[Annotated[list[Text], Field(max_length=1000)] | Text | None, Role.SHAPES_TASK] = None
    think_end_token: Annotated[Text | None, Role.SHAPES_TASK] = None
    score_metric: Annotated[Text | None, Role.SHAPES_TASK] = None
    score_scale: Annotated[Positive | None, Role.SHAPES_TASK, Role.OUTSIDE_ID] = None
    # This shows in the sampling settings that it leads to.
    prefer_task_settings: Annotated[bool, Role.OUTSIDE_ID] = False
    exact_length: Annotated[bool, Role.PER_REQUEST] = False
    seed: Annotated[Natural, Role.PER_REQUEST] = 0
    top_p: Annotated[float, Field(gt=0, le=1), Role.PER_REQUEST] = 1.0
    score_timeout_s: Annotated[Positive, Role.OUTSIDE_ID] = 60.0
    timing: bool = False
    timing_rounds: Annotated[int, Field(ge=1, le=1000)] = 3
    case_type: Literal["accuracy", "performance"] | None = None
    num_prompts: Annotated[Length | None, Role.LOAD] = None
    max_out_len: Annotated[Length | None, Role.LOAD] = None
    batch_size: Annotated[Length | None, Role.LOAD] = None
    request_rate: Annotated[NonNegative | None, Role.LOAD] = None
    baseline: Annotated[NonNegative | None, Role.OUTSIDE_ID, Role.TARGET] = None
    threshold: Annotated[NonNegative | None, Role.OUTSIDE_ID, Role.TARGET] = None
    job_name: str | None = None
    benchmark_name: str | None = None


@dataclass(frozen=True)
class Resources:
    """Where engines run, and how long to bear with them. None of it enters a case id."""

    device: Literal["auto", "cpu", "gpu", "npu"] = "auto"
    engines: Width | None = None
    device_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    accelerator_type: str | None = None
    devices_per_node: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The devices of the largest node that the autoscaler can add. Without it, only running nodes count."""
    placement_timeout_s: Positive = 900.0
    start_timeout_s: Positive = 1800.0
    hang_timeout_s: Positive = 600.0
    max_retries: Tries = 3
    scorers: Annotated[int, Field(ge=1, le=256)] | None = None
