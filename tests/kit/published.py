"""The shapes of the published checkpoints, as their config.json gives them."""

_QWEN_2_7B = {"num_attention_heads": 28, "num_key_value_heads": 4, "rope_theta": 1e6, "vocab_size": 152064}
_QWEN_3 = {"rope_theta": 1e6, "vocab_size": 151936}

CONFIGS = {
    "Dream-org/Dream-v0-Base-7B": _QWEN_2_7B,
    "apple/DiffuCoder-7B-Instruct": _QWEN_2_7B,
    "Efficient-Large-Model/Fast_dLLM_v2_7B": _QWEN_2_7B,
    "Efficient-Large-Model/Fast_dLLM_v2_1.5B": _QWEN_3 | {"num_attention_heads": 12, "num_key_value_heads": 2},
    "JetLM/SDAR-1.7B-Chat": _QWEN_3 | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "JetLM/SDAR-8B-Chat": _QWEN_3 | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "JetLM/SDAR-30B-A3B-Chat": _QWEN_3 | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128},
    "GSAI-ML/LLaDA-8B-Instruct": {
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "rope_theta": 5e5,
        "vocab_size": 126464,
    },
    "inclusionAI/LLaDA2.0-mini": {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 6e5,
        "partial_rotary_factor": 0.5,
        "vocab_size": 157184,
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
}
HEAD_DIM = 128
"""Of all of them."""

OF_FAMILY = {
    "dream": "Dream-org/Dream-v0-Base-7B",
    "diffucoder": "apple/DiffuCoder-7B-Instruct",
    "fast_dllm_v2": "Efficient-Large-Model/Fast_dLLM_v2_1.5B",
    "llada": "GSAI-ML/LLaDA-8B-Instruct",
    "llada2": "inclusionAI/LLaDA2.0-mini",
    "llada2_mini": "inclusionAI/LLaDA2.0-mini",
    "sdar": "JetLM/SDAR-1.7B-Chat",
    "sdar_moe": "JetLM/SDAR-30B-A3B-Chat",
    # These two borrow the shape of another dense model of 8B weights.
    "dream_reasoner": "JetLM/SDAR-8B-Chat",
    "stable_diffcoder": "JetLM/SDAR-8B-Chat",
}
