"""What is hidden, and what of that still enters a key."""

import json

import pytest

import raybench
from raybench.config import secrets
from raybench.config.settings import Settings
from tests.analysis.stores import invoke
from tests.tasks import folder

CREDENTIALS = [
    *({"envs": {name: "VALUE"}} for name in ("HF_TOKEN_READ", "OPENAI_API_KEY_PROD", "DB_PWD", "AWS_ACCESS_KEY_ID")),
    *({"backend_args": {"extra_body": {name: "VALUE"}}} for name in ("secretKey", "privateKey", "X-Api-Key")),
    {"serve_cmd": ["s", "--header", "Authorization: Basic VALUE"]},
    {"serve_cmd": ["s", "-H", "X-Api-Key: VALUE"]},
    {"serve_cmd": ["sh", "-c", "s --seed 1024 --api-key VALUE"]},
    {"serve_cmd": ["s", "--api-key", "${DOOR}"], "envs": {"DOOR": "VALUE"}},
    {"backend_args": {"api_key_env": "MY_KEY"}, "envs": {"MY_KEY": "VALUE"}},
    {"base_url": "http://user:VALUE@127.0.0.1/v1"},
    {"task_args": {"judge": {"api_key": "VALUE"}}},
    {"backend_args": {"accessToken": "VALUE"}},
    {"extra_engine_kwargs": {"hf_token": "VALUE"}},
    {"dataset_data_files": {"test": "https://127.0.0.1/d.jsonl?sig=VALUE"}},
    {"output_dir": "s3://id:VALUE@bucket/results"},
    {"label": "with --hf-token VALUE"},
    {"search": {"space": {"task_args.api_key": ["VALUE"]}}},
]
DOUBTFUL = [
    {"serve_args": {"--reasoning-end-token": "<VALUE>"}},
    {"serve_args": {"--secret-word": "VALUE"}},
    {"serve_cmd": ["s", "--system-prompt=the password=VALUE"]},
    {"backend_args": {"extra_body": {"chat_template_kwargs": {"think_token": "VALUE"}}}},
    {"backend_args": {"extra_body": {"watermark": {"secret_key": "VALUE"}}}},
    {"chat_template_args": {"password": "VALUE"}},
    {"rule_args": {"secret": "VALUE"}},
    {"envs": {"MY_KEY": "VALUE"}},
    {"serve_cmd": ["s", "--hf-token", "abcdef", "VALUE"]},
]


def loaded(settings, value):
    return raybench.load_sweep(json.loads(json.dumps({"model_path": "m", **settings}).replace("VALUE", value)))


@pytest.mark.parametrize("settings", CREDENTIALS + DOUBTFUL, ids=str)
def test_a_secret_is_hidden_and_only_a_sure_credential_leaves_the_keys(settings):
    one, other = (loaded(settings, value).to_dict() for value in ("Zq81-one", "Zq81-other"))

    assert "Zq81" not in json.dumps(one) and "Zq81-one" in json.dumps(secrets.reveal(one))
    assert (one == other) == (settings in CREDENTIALS)


def test_names_of_columns_and_tokens_stay_readable():
    settings = {
        "task_args": {"answer_key": "gold_label", "split_token": "<sep>"},
        "rule_args": {"end_token": 151645},
        "backend_args": {"api_key_env": "MY_KEY"},
        "serve_cmd": ["s", "--mask-token-id", "151666", "--api-key-file", "/run/key", "-e", "PWD=/home/me"],
    }
    assert not secrets.found_in(loaded(settings, "").to_dict())


def test_an_engine_gets_a_value_with_its_own_type():
    values = loaded({"rule_args": {"salt_key": 123456789}}, "").common.values
    assert Settings(values).for_engines()["rule_args.salt_key"] == 123456789 != values["rule_args.salt_key"]


@pytest.mark.parametrize(
    "settings", [{"model_path": "https://me:VALUE@127.0.0.1/m"}, {"grid": {"envs.API_KEY, seed": [["VALUE"]]}}]
)
def test_an_error_about_a_value_does_not_show_it(settings):
    with pytest.raises(raybench.ConfigError) as raised:
        loaded(settings, "Zq81-one")
    assert "Zq81" not in str(raised.value)


def test_a_stored_sweep_does_not_run_without_a_value_that_can_change_answers(bench, in_process):
    settings = {"backend": "server", "serve_cmd": ["s"], "dataset_name": "sums", "include_path": str(bench.tasks)}
    stored = json.loads(json.dumps(loaded(settings | DOUBTFUL[0], "end").to_dict()))
    with pytest.raises(raybench.ConfigError, match="reasoning-end-token is masked"):
        raybench.run(stored, bench.store)


def test_a_task_gets_its_credential_and_nothing_else_does(bench, in_process, capsys):
    (bench.tasks / "own.py").write_text(
        "import datasets\n"
        "def load(api_key, **_):\n"
        "    assert api_key.startswith('Zq81-good'), f'{api_key} is refused'\n"
        "    return {'train': datasets.Dataset.from_list([{'q': 'Q?', 'a': 'A'}])}\n"
    )
    config = {name: value for name, value in folder.QA.items() if not name.startswith("dataset_")}
    folder.write(bench, "qa", {"task": "qa", "custom_dataset": "!function own.load", **config})

    def run(key):
        sweep = bench.sweep(eval={"dataset_name": "qa", "task_args": {"api_key": key}})
        return invoke(capsys, "run", sweep, "--out", bench.store)

    assert run("Zq81-good-1").status == run("Zq81-good-2").status == 0
    refused = run("Zq81-bad")

    assert "*** is refused" in refused.words and "Zq81" not in refused.words
    assert bench.stored_samples() == len(bench.cases()) == 1 and "Zq81" not in str(bench.cases())
    assert not [path for path in bench.store.rglob("*.json") if "Zq81" in path.read_text()]
