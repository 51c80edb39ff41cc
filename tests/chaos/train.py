"""The storm's trainer as a script, with which its forks are started."""

import os
import pickle
from pathlib import Path

from tests.chaos import jobs

# The files that ask for faults are for its source.
(home := Path(os.environ["BUSRUN_NAME"])).mkdir(exist_ok=True)
os.chdir(home)
Path("hurry").touch()
Path("result").write_bytes(pickle.dumps(jobs.trainer(**jobs.SETTINGS)))
