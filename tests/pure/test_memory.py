import pytest
import torch

from busrun import BusrunError
from busrun.memory import reserve
from busrun.state.weights import pack_weights, unpack_weights

SIZE = 5 * 1024 * 1024


def address_of(content):
    return torch.frombuffer(content, dtype=torch.uint8).data_ptr()


@pytest.mark.parametrize("keep", [lambda content: content[7:9], lambda content: unpack_weights(content)["a"][1:]])
def test_room_is_used_again_only_once_nothing_refers_to_it(keep):
    blob = b"".join(pack_weights({"a": torch.ones(SIZE // 4)}))
    content = reserve(len(blob))
    content[:] = blob
    address, kept = address_of(content), keep(content)
    del content
    other = reserve(len(blob))
    assert address_of(other) != address
    del kept
    assert address_of(reserve(len(blob))) == address


def test_a_copy_in_room_that_was_used_has_the_same_bytes_as_the_original():
    weights = {"odd": torch.arange(SIZE - 99).byte(), "turned": torch.rand(3, 5).t(), "none": torch.ones(0, 2)}
    weights |= {"sparse": torch.eye(2).to_sparse(), "flag": torch.tensor(True)}
    reserve(SIZE + 4096)[:] = b"\xff" * (SIZE + 4096)
    assert b"".join(pack_weights(weights, copy=True)) == b"".join(pack_weights(weights))


def test_an_impossible_size_is_refused():
    with pytest.raises(BusrunError, match="no room for"):
        reserve(2**63 - 1)
