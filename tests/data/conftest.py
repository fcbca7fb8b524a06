import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Save bytes, text (line endings as given) or JSON data under a name."""

    def save(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
