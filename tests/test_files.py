"""Saving over a file."""

import stat

import pytest

import flydsl.graph as fg


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_it_keeps_its_permissions_and_its_links(mode, tmp_path):
    program = fg.jit(fg.negative).compile(fg.spec((4,), fg.float32))
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to(file)
    for saved in (program, program.schedule):
        file.write_text("old")
        file.chmod(mode)
        saved.save(link)
        assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == mode and file.read_text() != "old"
