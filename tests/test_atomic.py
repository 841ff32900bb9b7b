import os

import pytest

from rbf_torch.atomic import replace_file


def test_the_old_file_stays_until_the_block_ends(tmp_path):
    path = tmp_path / "model.ckpt"
    path.write_text("old")
    with replace_file(path) as temporary:
        temporary.write_text("new")
        assert (temporary.parent, temporary.suffix) == (path.parent, ".ckpt")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_only_the_old_file(tmp_path, error):
    path = tmp_path / "model.ckpt"
    path.write_text("old")
    with pytest.raises(error), replace_file(path) as temporary:
        temporary.write_text("half")
        raise error
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_permissions_are_normal_for_a_new_file_and_kept_for_an_old_one(tmp_path):
    plain, path = tmp_path / "plain", tmp_path / "new"
    plain.write_text("a")
    with replace_file(path) as temporary:
        temporary.write_text("a")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    with replace_file(path) as temporary:
        temporary.write_text("b")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.name != "posix", reason="symbolic links")
def test_a_link_is_written_through(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    link.symlink_to(real)
    with replace_file(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert real.read_text() == "new"


def test_a_missing_folder_and_a_folder_as_target_are_named(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="nowhere"),
        replace_file(tmp_path / "nowhere" / "a"),
    ):
        pass
    with pytest.raises(ValueError, match="folder"), replace_file(tmp_path):
        pass


def test_a_read_only_file_is_kept(tmp_path, monkeypatch):
    path = tmp_path / "model.ckpt"
    path.write_text("old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Mode bits do not bind the superuser.
    with pytest.raises(PermissionError, match="read-only"), replace_file(path):
        pass
    assert path.read_text() == "old"
