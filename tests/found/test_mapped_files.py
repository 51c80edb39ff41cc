"""NumPy's mapped files, which outlast the process that has written to them."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import pytest

from busrun.notices import BusrunWarning
from tests.found.harness import run_script

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")


def test_a_mapped_file_that_the_script_only_reads_is_left_as_its_user_has_changed_it():
    source = """
        class Tokens(Noisy):
            def __init__(self):
                self.data = np.memmap("tokens.dat", "float64")
        tokens, data = Tokens(), [0.0]
        for i in busrun.steps(4):
            data[0] = step(scale=1 + tokens.data[0])
            assert i < 2 or tokens.data[0]
    """
    np.zeros(4).tofile("tokens.dat")
    with pytest.raises(AssertionError):
        run_script(source, checkpoint_dir="saved", checkpoint_every=1)
    np.ones(4).tofile("tokens.dat")
    run_script(source, checkpoint_dir="saved", checkpoint_every=1)
    assert np.fromfile("tokens.dat").tolist() == [1] * 4


def test_mapped_files_are_put_back_after_a_failure_also_before_their_first_write():
    source = """
        class Soft(Noisy):
            def __init__(self):
                self.labels = np.load("labels.npy", mmap_mode="r+")
        data, bank, shard = Soft(), np.load("bank.npy", mmap_mode="r+"), None
        for i in busrun.steps(6):
            assert i != FAILING or os.path.exists("failed") or open("failed", "w").close()
            bank[i % 2] += step(scale=1 + float(bank.sum() + data.labels.sum()))
            data.labels[0] += bank[0] / 9
            shard = np.load("shard.npy", mmap_mode="r+") if i == 3 else shard
            if shard is not None:
                shard[0] += bank[1]
                shard.flush()
        result = [np.load(f"{name}.npy") for name in ("labels", "bank", "shard")]
    """

    def run(failing_step, folder):
        for name in ("labels", "bank", "shard"):
            np.save(f"{name}.npy", np.zeros(2))
        Path("failed").unlink(missing_ok=True)
        start = functools.partial(run_script, source.replace("FAILING", str(failing_step)), checkpoint_every=4)
        with contextlib.suppress(AssertionError):
            return start(checkpoint_dir=folder)
        return start(checkpoint_dir=folder)

    assert run(None, "unbroken") == run(2, "early") == run(5, "late")


def test_a_large_mapped_file_that_the_loop_changes_is_named(monkeypatch):
    monkeypatch.setattr("busrun.found.arrays._MOST_HASHED_BYTES", 16)
    np.save("bank.npy", np.zeros(9))
    source = """
        bank, table = np.load("bank.npy", mmap_mode="c"), np.load("bank.npy", mmap_mode="r+")
        for i in busrun.steps(3):
            bank[i] = step(scale=1 + table[i])
    """
    with pytest.warns(BusrunWarning, match=r"cannot save bank \(a memmap that the loop has changed\)\."):
        run_script(source, checkpoint_dir="saved")
