from tests.streams.conftest import deployment  # noqa: F401
