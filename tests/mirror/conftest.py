import itertools
import os
import re
import subprocess
import sys
import urllib.request

import pytest

from tests.chaos.proxy import Proxy

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
_SERVER = """
from moto.server import ThreadedMotoServer
import logging, sys
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
_numbers = itertools.count()


@pytest.fixture(scope="session")
def s3_port():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SERVER], env=os.environ | CREDENTIALS, **pipes) as server:
        yield int(server.stdout.readline())
        server.kill()


class Bucket:
    """On a real S3 server. Workers reach it through a proxy that a test can take down."""

    def __init__(self, port, proxy):
        self.name, self.proxy = f"bucket-{next(_numbers)}", proxy
        self.url, self._address = f"s3://{self.name}/run", f"http://127.0.0.1:{port}/{self.name}"
        self.environment = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}", "AWS_MAX_ATTEMPTS": "1"}
        self._ask("PUT")

    def keys(self):
        return re.findall(r"<Key>(.*?)</Key>", self._ask("GET"))

    def go_down(self):
        self.proxy.is_up = False
        self.proxy.cut()

    def _ask(self, method):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(urllib.request.Request(self._address, method=method)).read().decode()


@pytest.fixture
def bucket(s3_port):
    with Proxy(lambda: s3_port) as proxy:
        yield Bucket(s3_port, proxy)
