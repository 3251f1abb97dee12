import json
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from raybench.engines.torch.tokenizer import Tokenizer
from raybench.errors import ConfigError
from tests.engines.torch_kit import MASK, Driver, outcomes

CASE = {"block_size": 4, "buffer_size": 2, "max_tokens": 24, "max_nfe": 100, "ignore_eos": True}
CODE = {"auto_map": {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}}


@pytest.fixture
def copy(tiny_models, tmp_path):
    return lambda family="dream", name="model": shutil.copytree(tiny_models / family, tmp_path / name)


def answer(folder, prompt="Hello there", **settings):
    return outcomes([Driver(folder, **CASE, **settings).one(prompt)])


def edit(file, **changes):
    """Change keys of a JSON or safetensors file. None removes one."""
    is_json = file.suffix == ".json"
    content = json.loads(file.read_text()) if is_json else {n: t.clone() for n, t in load_file(file).items()}
    content = {name: value for name, value in (content | changes).items() if value is not None}
    file.write_text(json.dumps(content)) if is_json else save_file(content, file)


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8} | config))
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / "adapter_model.safetensors")
    return {"use_lora": True, "lora_path": str(folder)}


def test_shards_load_like_one_file_and_a_lost_one_is_named(copy):
    folder = copy()
    expected = answer(folder)
    tensors = load_file(folder / "model.safetensors")
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    assert answer(folder) == expected
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ConfigError, match="model-1"):
        answer(folder)


def test_tied_embeddings_stand_in_for_the_head(copy):
    tied, untied = copy(), copy(name="untied")
    embedding = load_file(tied / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit(untied / "model.safetensors", **{"lm_head.weight": embedding})
    edit(tied / "model.safetensors", **{"lm_head.weight": None})
    edit(tied / "config.json", tie_word_embeddings=True)

    assert answer(tied) == answer(untied)


def test_the_model_runs_in_the_dtype_that_its_config_names(copy):
    folder = copy("sdar")
    edit(folder / "config.json", torch_dtype="bfloat16")

    single, half = (
        Driver(path, model_name="sdar", **CASE).one("Hello there", accept_threshold=0.0).confidence[0]
        for path in (copy("sdar", name="single"), folder)
    )

    assert 1e-4 < abs(half - single) < 0.1


def test_llada_loads_from_its_own_config_keys(copy):
    folder = copy("llada")
    expected = answer(folder, model_name="llada")
    llama = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    edit(folder / "config.json", model_type="llada", **dict.fromkeys((*llama, "head_dim", "max_position_embeddings")))

    assert answer(folder, model_name="llada") == expected


def test_rotary_settings_are_read_in_either_spelling(copy):
    plain, old, new = copy(), copy(name="old"), copy(name="new")
    scaling = {"rope_type": "linear", "factor": 2.0}
    edit(old / "config.json", rope_theta=50.0, rope_scaling=scaling)
    edit(new / "config.json", rope_theta=None, rope_parameters=scaling | {"rope_theta": 50.0})
    default = answer(plain)
    edit(plain / "config.json", rope_theta=50.0)

    assert answer(old) == answer(new) != answer(plain) != default


@pytest.mark.parametrize(
    ("family", "module", "config", "scale"),
    [
        ("dream", "model.layers.0.self_attn.q_proj", {}, 2),
        ("dream", "model.layers.1.mlp.up_proj", {"alpha_pattern": {"up_proj": 16}}, 4),
        ("llada", "model.transformer.blocks.0.attn_out", {"use_rslora": True}, 4),
    ],
)
def test_an_adapter_gives_the_answers_of_its_merged_weights(copy, tmp_path, family, module, config, scale):
    base, merged = copy(family), copy(family, "merged")
    down, up = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0)) / 8
    factors = {f"{module}.lora_A.weight": down.clone(), f"{module}.lora_B.weight": up.T.contiguous()}
    lora = write_adapter(tmp_path / "adapter", factors, **config)
    weight = load_file(base / "model.safetensors")[f"{module}.weight"]
    edit(merged / "model.safetensors", **{f"{module}.weight": weight + scale * up.T @ down})

    assert answer(base, model_name=family, **lora) == answer(merged, model_name=family)
    assert answer(base, model_name=family) != answer(merged, model_name=family)


@pytest.mark.parametrize(
    "shapes",
    [
        {"9.mlp.up_proj.lora_A.weight": (4, 64), "9.mlp.up_proj.lora_B.weight": (64, 4)},
        {"0.mlp.up_proj.lora_A.weight": (4, 32), "0.mlp.up_proj.lora_B.weight": (64, 4)},
        {"0.mlp.up_proj.lora_A.weight": (4, 64), "0.mlp.up_proj.lora_B.weight": (64, 2)},
        {"0.mlp.up_proj.lora_A.weight": (4, 64)},
        {"0.mlp.up_proj.lora_magnitude_vector": (64,)},
    ],
)
def test_an_adapter_that_does_not_apply_fails_the_start(copy, tmp_path, shapes):
    lora = write_adapter(tmp_path / "adapter", {f"model.layers.{n}": torch.ones(shape) for n, shape in shapes.items()})

    with pytest.raises(ConfigError, match=r"adapter .*up_proj"):
        Driver(copy(), **lora)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("model.safetensors", {"model.layers.1.mlp.up_proj.weight": None}, "no weight 'model.layers.1.mlp.up_proj"),
        ("model.safetensors", {"lm_head.weight": None}, "no weight 'lm_head"),
        ("model.safetensors", {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)}, "q_norm.*Check model_name"),
        ("config.json", {"intermediate_size": 32}, "has the shape"),
        ("config.json", {"hidden_size": None}, "neither a masked LM nor a dream model"),
        ("config.json", {"mask_token_id": 104}, "mask_token_id is 104"),
    ],
)
def test_a_checkpoint_that_does_not_fit_fails_the_start(copy, file, change, words):
    folder = copy()
    edit(folder / file, **change)

    with pytest.raises(ConfigError, match=words):
        Driver(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_that_was_cut_short_is_named(copy, file, share):
    folder = copy()
    content = (folder / file).read_bytes()
    (folder / file).write_bytes(content[: int(share * len(content))])

    with pytest.raises(ConfigError, match=f"{file} cannot be read"):
        Driver(folder)


def test_weights_that_give_nan_raise_instead_of_answering(copy):
    folder = copy()
    edit(folder / "model.safetensors", **{"model.norm.weight": torch.full((64,), torch.nan)})

    with pytest.raises(FloatingPointError):
        answer(folder)


def test_a_checkpoints_own_code_is_not_run_without_consent(copy):
    folder = copy()
    expected = answer(folder)
    (folder / "custom.py").write_text("raise SystemExit('the code ran')")
    edit(folder / "config.json", **CODE)
    edit(folder / "tokenizer_config.json", tokenizer_class="Tokenizer", **CODE)
    assert answer(folder) == expected

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match="trust_remote_code"):
        Driver(folder)

    # Dream's layout: a vocabulary and merges, with the special tokens listed in the config.
    vocabulary = {token: token_id for token, token_id in tokenizer["model"]["vocab"].items() if token_id < 97}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    listed = {token.pop("id"): token for token in tokenizer["added_tokens"]}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=listed, unk_token="<|pad|>")
    assert answer(folder) == expected


@pytest.mark.slow
def test_with_consent_the_checkpoints_tokenizer_class_is_used(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = copy()
    expected = answer(folder, "hello")
    (folder / "custom.py").write_text(
        "import tokenizers\nimport transformers\n"
        "class Lower(transformers.PreTrainedTokenizerFast):\n"
        "    def __init__(self, *args, **kwargs):\n"
        "        super().__init__(*args, **kwargs)\n"
        "        self.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()\n"
    )
    edit(folder / "tokenizer_config.json", tokenizer_class="Lower", auto_map={"AutoTokenizer": [None, "custom.Lower"]})

    assert answer(folder, "HELLO", **{"backend_args.trust_remote_code": True}) == expected != answer(folder, "HELLO")


def test_tokenizer_path_and_add_bos_token_are_honoured(copy):
    model, other = copy(), copy(name="other")
    edit(other / "tokenizer_config.json", bos_token="<|pad|>")

    assert answer(model, "Hi", tokenizer_path=str(other), add_bos_token=True) == answer(model, "<|pad|>Hi")
    assert answer(model, "Hi", add_bos_token=True) == answer(model, "Hi") != answer(model, "<|pad|>Hi")


def test_a_prompt_that_opens_with_the_bos_token_gets_no_second_one(copy):
    folder = copy()
    expected = answer(folder, "<|pad|>Hi")
    edit(folder / "tokenizer_config.json", bos_token="<|pad|>")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|pad|> $A", special_tokens=[("<|pad|>", 97)])
    tokenizer.save(str(folder / "tokenizer.json"))

    assert answer(folder, "Hi") == answer(folder, "<|pad|>Hi") == expected
    assert answer(folder, "<|pad|>Hi", add_bos_token=True) == expected


@pytest.mark.parametrize(("setting", "config", "expected"), [(7, 8, 7), (151666, 8, 8), (151666, None, MASK)])
def test_the_mask_id_is_the_users_then_the_checkpoints_then_the_tokenizers(tiny_models, setting, config, expected):
    assert (
        Tokenizer(tiny_models / "dream", {"mask_token_id": config}, setting, trust_remote_code=False).mask == expected
    )
