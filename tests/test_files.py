import pytest

from fused import files


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "result.json"
    files.write_text(path, "old")

    def fail_midway():
        with files.replacing(path) as partial:
            partial.write_text("ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail_midway()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_cache_folder_can_be_chosen_and_is_not_created(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_CACHE_DIR", str(tmp_path / "cache"))
    assert files.cache_dir() == tmp_path / "cache"
    assert not files.cache_dir().exists()
