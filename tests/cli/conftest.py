import pytest


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """Or what standard error holds would depend on how busy the machine is."""
    monkeypatch.setenv("RANKPLAN_PROGRESS", "0")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
