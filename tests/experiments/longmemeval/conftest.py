from tests.envs.longmemeval.conftest import env, path  # noqa: F401
