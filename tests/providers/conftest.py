import pytest


@pytest.fixture
def mode():
    """Of a user's Azure scale set."""
    return "Uniform"
