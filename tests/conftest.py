import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.disks import Disk
from tests.ranks.harness import Launcher
from tests.support import LiveBus, Processes, without_own_bus

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("BUSRUN_")]:
    del os.environ[variable]
# Two test processes share two cores with the workers that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
torch.set_num_threads(1)
# No test cuts the power, and waiting for the disk is a third of one that saves at each step. Real starts still do.
os.fsync = os.fstat
# Under nohup or in a background job they would be ignored, and every worker would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="how many runs tests/chaos makes, and how many random loops tests/found")
    parser.addoption("--long", action="store_true", help="also run the tests that take long, and more of their cases")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a CUDA device, and only those")
    parser.addoption("--isolated", action="store_true", help="also run the tests that need root, iproute2 and Slurm")


def pytest_configure(config):
    if config.getoption("--gpu"):
        config.option.markexpr = "gpu"
        # The usual check starts CUDA's driver, which no process that is forked afterwards can use.
        os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    else:
        # A Trainer takes a GPU if it sees one, and the other tests compare with what the CPU computes.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    # Otherwise each forked loader worker, and each scan of the heap, goes through all that was imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not item.config.getoption("--isolated"):
        pytest.skip("needs root: run bin/test --isolated")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("takes long: run bin/test --long")
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a CUDA device: run bin/test --gpu")


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_no_own_bus():
    with without_own_bus():
        yield


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as made:
        if not made.is_mounted:
            pytest.skip("needs the right to mount a tmpfs")
        yield made


@pytest.fixture
def ranks(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher


@pytest.fixture
def live(processes, tmp_path):
    """A coordinator in a process of its own, and a client that is connected to it."""
    bus = LiveBus(processes, tmp_path / "bus")
    yield bus
    bus.client.close()
