from cli.conftest import _as_a_new_process  # noqa: F401 - a fixture
