import contextlib
import json
import shutil

import pytest
import torch

import busrun
from busrun.client.session import Deadline, Session
from busrun.federation.update_store import UpdateStore
from busrun.transport import beside, bulk
from busrun.transport.directory import locate
from tests.support import PATIENCE, assert_identical, in_background

DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    - {each for name, each in vars(torch).items() if name.startswith(("qint", "quint", "bits", "float4"))}
    - {getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)},
    key=str,
)


class Zoo(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = torch.nn.Embedding(300, 700), torch.nn.Linear(700, 300)
        self.head.weight = self.embedding.weight
        for index, dtype in enumerate(DTYPES):
            bits = torch.randint(2 if dtype == torch.bool else 120, (3, 5 * dtype.itemsize), dtype=torch.uint8)
            self.register_buffer(f"dtype_{index}", bits.view(dtype))
        self.register_buffer("transposed", torch.rand(3, 5).T)
        self.register_buffer("strided", torch.rand(10)[::3])
        self.register_buffer("scalar", torch.rand(()))
        self.register_buffer("empty", torch.rand(0, 3))
        self.register_buffer("special", torch.tensor([float("nan"), float("inf"), -0.0]))


def held(live, state):
    def loop():
        with busrun.attach(state=state, bus=live.path, start_interrupted=True) as run:
            for _ in run.batches(range(5)):
                pass

    worker = in_background(loop)
    live.client.wait("trainer", state="interrupted")
    return worker


def test_every_dtype_tied_and_strided_tensors_cross_unchanged(live):
    model, other = Zoo(0), Zoo(1)
    worker = held(live, {"model": model})
    fetched = live.client.weights("trainer")
    assert_identical(fetched, model.state_dict())
    assert fetched["head.weight"] is fetched["embedding.weight"]

    live.client.load_weights("trainer", other.state_dict())
    assert_identical(model.state_dict(), other.state_dict())
    assert model.head.weight is model.embedding.weight
    live.client.terminate("trainer")
    worker.result(PATIENCE)

    restored = Zoo(2)
    with busrun.attach(state={"model": restored}, bus=live.path):
        assert_identical(restored.state_dict(), other.state_dict())


def test_weights_that_do_not_fit_change_nothing(live):
    model = torch.nn.Linear(2, 3)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    worker = held(live, {"net": model})
    with pytest.raises(busrun.BusrunError, match=r"bias is \[4\] there and \[3\] here"):
        live.client.load_weights("trainer", {"weight": torch.ones(3, 2), "bias": torch.ones(4)})
    with pytest.raises(busrun.BusrunError, match="missing: bias; unexpected: other"):
        live.client.load_weights("trainer", {"weight": torch.ones(3, 2), "other": torch.ones(3)})
    with pytest.raises(busrun.BusrunError, match=r"bias is sparse \[3\] there"):
        live.client.load_weights("trainer", {"weight": torch.ones(3, 2), "bias": torch.ones(3).to_sparse()})
    assert_identical(live.client.weights("trainer"), before)
    live.client.terminate("trainer")
    worker.result(PATIENCE)


def test_the_model_is_never_a_guess_among_several(live):
    worker = held(live, {"generator": torch.nn.Linear(1, 1), "critic": torch.nn.Linear(1, 1)})
    with pytest.raises(busrun.BusrunError, match="critic, generator"):
        live.client.weights("trainer")
    live.client.terminate("trainer")
    worker.result(PATIENCE)


def test_weights_cross_the_sockets_for_a_peer_with_no_bus_directory(live, tmp_path):
    live.held_trainer(ballast=200_000)
    shutil.copytree(live.path, tmp_path / "copy")
    shutil.copy(live.path / "bus.json", tmp_path / "copy" / "elsewhere.json")
    with busrun.connect("copy/elsewhere.json") as bus:
        weights = {key: torch.rand(each.shape).to(each.dtype) for key, each in bus.weights("trainer").items()}
        bus.load_weights("trainer", weights)
        assert_identical(bus.weights("trainer"), weights)
    assert list((tmp_path / "copy" / "weights").iterdir()) == []


def test_a_store_that_is_deleted_or_copied_in_part_gives_way_to_the_sockets(live, tmp_path):
    content = bytes(range(256)) * 2000
    shutil.rmtree(live.path / "weights")
    blob = live.client._session.attempt(lambda channel: bulk.upload(channel, [memoryview(content)]), Deadline(PATIENCE))
    shutil.copytree(live.path, tmp_path / "copy")
    (tmp_path / "copy" / "weights" / blob.id).write_bytes(content[:1000])
    # As an earlier release's file, it names no folder.
    file = tmp_path / "copy" / "bus.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"folder": None}))
    with contextlib.closing(Session(locate("copy"), print)) as session:
        assert session.attempt(lambda channel: bulk.download(channel, blob), Deadline(PATIENCE)) == content
        assert UpdateStore(session, tmp_path / "updates", list).fetch(blob).read_bytes() == content


def test_a_blob_that_is_interrupted_leaves_no_file(tmp_path):
    def pieces():
        yield memoryview(b"first")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        beside.write_blob(tmp_path, pieces())
    assert list(tmp_path.iterdir()) == []
