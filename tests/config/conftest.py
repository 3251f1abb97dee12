from tests.kit.task_calls import tasks_in_process  # noqa: F401
