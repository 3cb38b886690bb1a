import os

import pytest

from tomlm import TomlmError
from tomlm.core.files import member


@pytest.mark.parametrize("name", ["loop", "x" * 5000, "a\0b", "\ud800"], ids=["loop", "long", "null", "surrogate"])
def test_a_name_that_cannot_be_opened_is_refused(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(TomlmError, match="cannot be opened"):
        member(tmp_path, name)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    with pytest.raises(TomlmError, match="is a pipe"):
        member(tmp_path, "config.json")


def test_only_a_link_may_reach_the_hub_caches_blobs(tmp_path):
    (snapshot := tmp_path / "models--a--b" / "snapshots" / "c").mkdir(parents=True)
    (snapshot / "token").symlink_to("../../../token")
    for name in ("../../blobs/other", "../../../blobs/ab/other", "token"):
        with pytest.raises(TomlmError, match="leads outside"):
            member(snapshot, name)
