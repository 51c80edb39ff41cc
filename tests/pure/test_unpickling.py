"""What a checkpoint's pickles may have in them. Each payload would at worst create a file in the test's folder."""

import argparse
import collections
import configparser
import dataclasses
import datetime
import enum
import functools
import io
import logging
import operator
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
import typing
import uuid
import warnings
import zoneinfo
from pathlib import Path
from subprocess import Popen
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpointer
from psutil import Process
from torch import nn
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

import busrun
from busrun.adapters.lightning_loading import Loader, _load
from busrun.state.allowed import JobTypes
from busrun.state.shards import Stored, laid_out
from busrun.state.unpickling import Refused, Unpickler


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    class Level(enum.IntFlag):
        LOW = 1
        HIGH = 2

    width: int
    level: Level


class Pair(typing.NamedTuple):
    one: int
    other: float


class Writer:
    def __init__(self, path):
        Path(path).touch()

    def rate(self):
        return 1


class Span:
    def __init__(self, length):
        self.length = length

    def __reduce__(self):
        return Span, (self.length,)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, activation="gelu")


def touch(path):
    Path(path).touch()


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def reloaded(value, held=()):
    torch.save({"value": value, "path": Path()}, "saved.pt")
    return _load(Path("saved.pt"), JobTypes([], held))["value"]


def test_ordinary_values_load_with_nothing_declared():
    values = [
        *(
            argparse.Namespace(lr=0.1, out=Path("a")),
            Colour.RED,
            Config(3, Config.Level(3)),
            Pair(1, 2.0),
            Config.Level,
        ),
        *(np.float32(1), np.arange(3), np.array(["a", None]), np.zeros(1, "i4,f8"), np.float16, np.dtype("f4")),
        *({1}, frozenset([1]), b"", b"\xff", bytearray(b"a"), 1j, range(3), slice(1), 2**80, type(None), int, str),
        *(collections.defaultdict(list, a=[1]), collections.deque([1], 2), collections.Counter("a"), re.compile("a")),
        *(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), uuid.UUID(int=1), torch.float16, torch.device("cpu")),
        *(nn.ReLU, torch.optim.AdamW, nn.functional.gelu, nn.functional.relu, torch.tanh, touch, Writer),
        *(functools.partial(torch.optim.SGD, lr=0.1), nn.CrossEntropyLoss(torch.ones(2)), Net()),
    ]
    assert list(map(repr, reloaded(values))) == list(map(repr, values))
    generators = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
    assert [each.random() for each in reloaded(generators)] == [each.random() for each in generators]
    assert reloaded(Writer("made").rate)() == 1


def test_the_standard_librarys_harmless_values_load():
    values = [
        *(max, sum, operator.itemgetter("a", 1), logging.getLogger("a"), logging.getLogger(), np.ma.masked),
        *(collections.UserDict(a=1), collections.UserList([1]), collections.ChainMap({"a": 1}, {"b": 2})),
        *(np.ma.array([1.0, 2.0], mask=[0, 1]), datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))),
    ]
    assert list(map(repr, reloaded(values))) == list(map(repr, values))
    lazy = nn.LazyLinear(3)
    assert reloaded(lazy, held=[lazy])(torch.ones(2)).shape == (3,)


def test_a_config_parser_and_its_sections_load():
    parser = configparser.ConfigParser(interpolation=configparser.ExtendedInterpolation())
    parser.optionxform = str
    parser.read_string("[DEFAULT]\nBase = 2\n[train]\nwidth = ${Base}0\n")
    assert reloaded(parser) == parser
    assert reloaded(parser)["train"].getint("width") == reloaded(parser["train"]).getint("width") == 20


@pytest.mark.parametrize("saver", ["module", "callback", "layer", None])
def test_attributes_load_where_a_hook_could_have_saved_them(saver):
    import torchmetrics
    import transformers

    def kind(name, base, hook):
        return type(name, (base,), {hook: touch} if saver == name else {})

    module, callback = (
        kind("module", nn.Module, "on_save_checkpoint")(),
        kind("callback", object, "on_save_checkpoint")(),
    )
    module.hparams, module.layer = {}, kind("layer", nn.Module, "get_extra_state")()
    module.layer.mean, module.layer.config = torchmetrics.MeanMetric(), transformers.GPT2Config(n_layer=3)
    trainer = SimpleNamespace(lightning_module=module, datamodule=None, callbacks=[callback], kept=torch.save)
    vars(trainer).update(strategy=None, optimizers=[], lr_scheduler_configs=[])
    module.trainer, module.read = trainer, torch.load
    allowed = Loader(trainer)._allowed
    assert not (allowed.may_hold(torch.load) or allowed.may_hold(torch.save))
    module.layer.mean.update(2.0)
    torch.save([module.layer.mean, module.layer.config], "saved.pt")
    if saver:
        mean, config = _load(Path("saved.pt"), allowed)
        assert (mean.compute(), config.n_layer) == (2, 3)
    else:
        with pytest.raises(Refused, match="MeanMetric"):
            _load(Path("saved.pt"), allowed)


def test_what_the_job_holds_or_has_declared_loads_too():
    values = [Span(2), functools.partial(touch, "a"), torch.utils.data.SequentialSampler([1]), torch.cumsum, np.tanh]
    for value in values:
        with pytest.raises(Refused):
            reloaded(value)
        assert type(reloaded(value, held=[{"key": value}])) is type(value)
    with torch.serialization.safe_globals([Writer]):
        reloaded(Call(Writer, ("made",)))
    assert Path("made").exists()


def forged(kind, **attributes):
    made = kind.__new__(kind)
    vars(made).update(attributes)
    return made


PAYLOADS = {
    "would change logging.Logger": Call(logging.getLogger, ("a",), {"disabled": True}),
    "call zoneinfo.ZoneInfo": Call(zoneinfo.ZoneInfo, ("../ran",)),
    "call ZoneInfo._unpickle": Call(zoneinfo.ZoneInfo._unpickle, ("no/such", 1)),
    "_mareconstruct": Call(np.ma.core._mareconstruct, (np.memmap, np.ndarray, (0,), "b")),
    "operator.attrgetter": operator.attrgetter("__globals__"),
    "ConfigParser.read": Call(getattr, (configparser.ConfigParser(), "read")),
    "call builtins.max": Call(max, ([1],)),
    "SectionProxy whose state": Call(
        list,
        (forged(configparser.SectionProxy, _name="ran", _parser=SimpleNamespace(options=touch, default_section="")),),
    ),
    "ChainMap whose state": collections.ChainMap(collections.defaultdict(Net), {"a": 1}),
    "UserDict whose state": forged(collections.UserDict, data=Config),
    "the method _key_to_attr": Call(dict, (forged(nn.ParameterDict, _keys={"ran": None}, _key_to_attr=touch),)),
    "the __dict__": Call(argparse.Namespace, (), (None, {"__dict__": {"keys": touch}})),
    "posix.system": Call(os.system, ("touch ran",)),
    "builtins.eval": Call(eval, ("open('ran', 'w').close()",)),
    "subprocess.Popen": Call(Popen, (["touch", "ran"],)),
    "subprocess.call": functools.partial(subprocess.call, ["touch", "ran"]),
    "operator.methodcaller": operator.methodcaller("touch"),
    "PosixPath.touch": Call(getattr, (Path("ran"), "touch")),
    "touch.__globals__": Call(getattr, (touch, "__globals__")),
    "builtins.getattr as a value": collections.defaultdict(getattr),
    "psutil.Process as a value": Process,
    "call tests.pure.test_unpickling.Writer": Call(Writer, ("ran",)),
    "call tests.pure.test_unpickling.touch": Call(touch, ("ran",)),
    "call functools.partial": functools.partial(touch, "ran"),
    "partial whose state": Call(functools.partial, (nn.ReLU,), (touch, ("ran",), None, None)),
    "_rebuild_from_type_v2": Call(torch._tensor._rebuild_from_type_v2, (touch, torch.Tensor, ("ran",), {})),
    "the method keys": Call(argparse.Namespace, (), {"keys": touch}),
    "would change": Call(getattr, (Config, "Level"), (None, {"ran": 1})),
    "call numpy.ndarray": Call(np.ndarray, ((1,), "O", bytes(8))),
    "_TemporaryFileCloser": tempfile._TemporaryFileCloser,
    "_load_from_bytes": Call(torch.storage._load_from_bytes, (b"",)),
}


@pytest.mark.parametrize("name", PAYLOADS)
def test_anything_else_is_refused_by_name(name):
    with pytest.raises(Refused, match=re.escape(name)):
        reloaded(PAYLOADS[name], held=[os.system, eval, Popen, subprocess.call, getattr])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"cthis\ns\n.",
        b"(Vran\nitests.pure.test_unpickling\nWriter\n.",
        b"\x80\x04ctests.pure.test_unpickling\nos.system\n.",
    ],
)
def test_no_module_is_imported_and_no_other_instruction_or_name_gets_around_the_list(content):
    with pytest.raises(Refused):
        Unpickler(io.BytesIO(content), JobTypes([], [])).load()
    assert "this" not in sys.modules and not Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_other_formats_of_torchs_are_refused():
    torch.save(Call(touch, ("ran",)), "legacy.pt", _use_new_zipfile_serialization=False)
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), "script.pt")
    for name in ("legacy.pt", "script.pt"):
        with pytest.raises(Refused):
            _load(Path(name), JobTypes([], []))


@pytest.mark.parametrize("forged", [None, "posix.system", "as a pickle", "not in its folder", "transform", "system"])
def test_shards_are_read_only_as_tensors_from_their_own_folder(forged, tmp_path):
    folder = tmp_path / "shards"
    with warnings.catch_warnings(action="ignore"):
        checkpointer.save({"w": torch.ones(2)}, checkpoint_id=folder)
    index = pickle.loads((folder / ".metadata").read_bytes())
    [place] = index.storage_data.values()
    if forged == "posix.system":
        index.planner_data = PAYLOADS[forged]
    elif forged == "as a pickle":
        index.state_dict_metadata["w"] = BytesStorageMetadata()
    elif forged == "not in its folder":
        (folder / place.relative_path).rename(tmp_path / "outside")
        place.relative_path = "../outside"
    elif forged == "transform":
        place.transform_descriptors = ["stream.zstd/1"]
    elif forged:
        torch.save(PAYLOADS["posix.system"], folder / place.relative_path)
        place.offset, place.length = 0, (folder / place.relative_path).stat().st_size
    (folder / ".metadata").write_bytes(pickle.dumps(index))

    def read():
        return laid_out({"w": Stored(folder, "w", torch.Size([2]), torch.float32)}, {})["w"].tolist()

    if forged:
        with pytest.raises(busrun.BusrunError, match=f"{forged}.*--fresh"):
            read()
    else:
        assert read() == [1, 1]
    assert not Path("ran").exists()
