import os

from safelaunch.supervisor import runtime


def test_a_folder_that_vanishes_under_the_sweep_ends_no_launch(tmp_path, monkeypatch):
    """Its own janitor may be at it too, between the look at the folder and its listing."""
    list_folder = os.scandir

    def remove_first(path):
        os.rmdir(path)
        return list_folder(path)

    monkeypatch.setattr(os, "scandir", remove_first)
    runtime.release_build_locks(tmp_path)
    assert not tmp_path.exists()
