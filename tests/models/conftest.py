import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A directory for models that does not exist yet."""
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path / "home" / "models"))
    return tmp_path / "home" / "models"
