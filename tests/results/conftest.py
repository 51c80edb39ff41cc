import contextlib
import shutil
import subprocess

import pytest

from tests import nursery
from tests.support import SCRIPTS, Processes

SECRET = "sesame"


@pytest.fixture(scope="session")
def _studied(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    shutil.copy(SCRIPTS / "study.py", home)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", home]
    for words in (["init", "-qb", "trunk"], ["add", "study.py"], ["commit", "-qm", "Add a script"]):
        subprocess.run([*git, *words], check=True)
    with Processes(home) as processes, contextlib.chdir(home):
        for lr in ("0.1", "0.02"):
            arguments = "--lr", lr, "--epochs=3", "--api-key", SECRET
            processes.start(home / "study.py", *arguments, imported=nursery.WITH_TORCH).ends()
    return home


@pytest.fixture
def studied(_studied, tmp_path):
    """The working directory is a copy of one with two finished runs. Returns the original."""
    shutil.copytree(_studied, tmp_path, dirs_exist_ok=True, symlinks=True)
    return _studied
