"""When a task cannot be used, the advice fits the cause."""

import pytest

from raybench import ConfigError
from tests.tasks.folder import planned, task

pytestmark = pytest.mark.usefixtures("tasks_in_process")


@pytest.mark.parametrize(
    ("function", "source", "advice"),
    [
        ("hooks.ask", "import no_such_package", "Install the package that has 'no_such_package'"),
        ("hooks.ask", "def ask(doc):\n    import no_such_package", "Install the package that has 'no_such_package'"),
        ("hooks.ask", "from json import nothing", "Install or upgrade what it imports"),
        ("hooks.ask", "import beside_it", r"Add \S+tasks to PYTHONPATH"),
        ("hooks.ask", "\ndef ask(doc:", r"Correct \S+hooks.py:2"),
        ("hooks.ask", "import os\nKEY = os.environ['NO_SUCH_KEY']", r"code was imported, at \S+hooks.py:2"),
        ("hooks.ask", "def ask(doc):\n    return doc['question']", r"at \S+hooks.py:2. Check that code"),
        ("hooks.ask", "def asks(doc): ...", "Check the names after `!function`"),
        ("hook.ask", "", "Check the names after `!function`"),
    ],
)
def test_a_fault_in_a_tasks_code_is_not_blamed_on_its_data(bench, function, source, advice):
    (bench.tasks / "hooks.py").write_text(source)
    (bench.tasks / "beside_it.py").touch()
    task(bench, doc_to_text=f"!function {function}")

    with pytest.raises(ConfigError, match=advice) as caught:
        planned(bench)

    assert "dataset_data_files" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("mmlu", "mmlu_generative"),
        ("mmlu_anatomy", "mmlu_anatomy_generative"),
        ("arc_challenge", "arc_challenge_chat"),
    ],
)
def test_a_task_that_needs_likelihoods_names_its_twin_that_generates(bench, name, twin):
    with pytest.raises(ConfigError, match=f"such as {twin}.$"):
        planned(bench, dataset_name=name)
