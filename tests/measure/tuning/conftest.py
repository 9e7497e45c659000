import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of tuned plans. Each test starts with none."""
    monkeypatch.setenv("DINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"
