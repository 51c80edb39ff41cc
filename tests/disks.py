"""A small file system that a test can fill."""

import contextlib
import subprocess


class Disk(contextlib.AbstractContextManager):
    def __init__(self, path, size="16m"):
        path.mkdir()
        self.path = path
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path]
        self.is_mounted = subprocess.run(command, capture_output=True, check=False).returncode == 0

    @contextlib.contextmanager
    def full(self):
        assert self.is_mounted
        with (self.path / "filler").open("wb", buffering=0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(65536))
        try:
            yield
        finally:
            (self.path / "filler").unlink()

    def __exit__(self, *_):
        if self.is_mounted:
            subprocess.run(["umount", "--lazy", self.path], check=True)
