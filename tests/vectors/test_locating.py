from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest

from steerlens.errors import FileError, InputError
from steerlens.vectors import load_vectors


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty Hub cache, with the Hub itself switched off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Lists the given file sizes as a repository, and returns the mock that downloads."""

    def serve(sizes):
        files = [SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()]
        download = Mock(return_value=str(tmp_path / "snapshot"))
        monkeypatch.setattr(huggingface_hub, "model_info", Mock(return_value=Mock(siblings=files)))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return download

    return serve


def test_a_cached_repository_loads_at_each_revision(vec, hub_cache):
    repository = hub_cache / "models--someone--vectors"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, vector in [("main", "a" * 40, vec), ("v1", "b" * 40, -vec)]:
        (repository / "refs" / revision).write_text(commit)
        vector.save(repository / "snapshots" / commit / "v.safetensors")
    assert load_vectors("someone/vectors")[9] == vec
    assert load_vectors("someone/vectors", revision="v1")[9] == -vec
    with pytest.raises(FileError, match="not a local path, is not cached"):
        load_vectors("someone/vectors", revision="v2")


def test_only_the_chosen_file_is_downloaded(vec, tmp_path, mock_hub):
    download = mock_hub({"README.md": 1, "a.gguf": 1, "sub/b.gguf": 1})
    with pytest.raises(FileError, match=r"2 vector files: 'a\.gguf', 'sub/b\.gguf'"):
        load_vectors("someone/vectors")
    download.assert_not_called()
    vec.save(tmp_path / "snapshot" / "sub" / "b.gguf")
    assert load_vectors("someone/vectors", filename="sub/b.gguf", revision="v1")[9] == vec
    download.assert_called_once()
    assert download.call_args.kwargs["allow_patterns"] == ["sub/b.gguf"]
    assert download.call_args.kwargs["revision"] == "v1"


def test_a_model_repository_is_refused_before_the_download(mock_hub):
    download = mock_hub({"config.json": 1, "model.safetensors": 2**32})
    with pytest.raises(FileError, match="4,096 MiB"):
        load_vectors("someone/model")
    download.assert_not_called()


@pytest.mark.parametrize(
    "name", ["vectors", "runs/v.gguf", "./runs/v", "a/b/c", "/absent/v", Path("runs/v")]
)
def test_a_mistyped_path_never_reaches_the_hub(mock_hub, name):
    mock_hub({})
    with pytest.raises(FileError, match="does not exist"):
        load_vectors(name)
    huggingface_hub.model_info.assert_not_called()


def test_a_folder_works_like_a_repository(vec, tmp_path):
    with pytest.raises(FileError, match="no file that ends in"):
        load_vectors(tmp_path)
    vec.save(tmp_path / "a.gguf")
    assert load_vectors(tmp_path)[9] == vec
    (-vec).save(tmp_path / "b.safetensors")
    assert load_vectors(tmp_path, filename="b.safetensors")[9] == -vec
    with pytest.raises(FileError, match=r"no file 'c\.gguf'.*'a\.gguf'"):
        load_vectors(tmp_path, filename="c.gguf")


def test_arguments_that_cannot_apply_are_not_ignored(vec):
    vec.save("v.gguf")
    for options, message in [
        ({"revision": "main"}, "no revisions"),
        ({"filename": "w.gguf"}, "already a file"),
        ({"layer": 3}, "no vector for block 3"),
    ]:
        with pytest.raises(InputError, match=message):
            load_vectors("v.gguf", **options)
    for source in ("", None):
        with pytest.raises(InputError, match="Give a path"):
            load_vectors(source)
