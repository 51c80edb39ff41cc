"""The adapters' side of `busrun verify`. The jobs are forked, since each real start would import a framework."""

import shutil

import pytest

from busrun.launch.trials import read_trace
from busrun.launch.verdict import differences
from busrun.protocol.probing import LIVE, STOPS, TRACES
from busrun.protocol.settings import LaunchNote, Probe


@pytest.mark.parametrize(("framework", "size"), [("ignite", 0), ("lightning", 2), ("transformers", 0)])
def test_epochs_are_cut_alike_after_a_restart(jobs, tmp_path, framework, size):
    def trace(makes_stops):
        shutil.rmtree(tmp_path / TRACES, ignore_errors=True)
        (tmp_path / TRACES).mkdir()
        probe = Probe(directory=str(tmp_path), epoch_steps=3, epochs=4, steps=12, makes_stops=makes_stops)
        job = jobs.start("train_probed", size, framework=framework, probe=LaunchNote(probe=probe).to_json())
        assert set(job.exit_codes()) == {0}, job.output()
        return read_trace(tmp_path / TRACES)

    (tmp_path / STOPS).mkdir()
    unbroken = trace(makes_stops=True)
    shutil.rmtree(tmp_path / LIVE)
    (tmp_path / STOPS / "middle").rename(tmp_path / LIVE)
    restarted = trace(makes_stops=False)
    assert (restarted[0].place.epoch, restarted[-1].place.step, restarted[-1].place.is_end) == (2, 12, True)
    assert restarted[-1].place.epoch >= 4
    assert [each for each in differences(unbroken, restarted) if each.kind != "environment"] == []
