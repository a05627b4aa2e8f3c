"""Fixtures that load a study file from its text."""

import pytest

from hpctl.studyfile import load
from hpd.protocol.errors import Refusal


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="s.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path.relative_to(tmp_path))

    return read


@pytest.fixture
def refused(read):
    def refused(text, name="s.yaml"):
        with pytest.raises(Refusal) as caught:
            read(text, name)
        return str(caught.value)

    return refused
