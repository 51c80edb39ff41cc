"""One file of `torch.save`: writing it, making sure that it loads, and loading it."""

import contextlib
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from busrun.checkpoint.manifest import digest
from busrun.files import MISSING, Unreadable, read_patiently, syncing
from busrun.garbage import collection_paused
from busrun.state.kept_buffers import LARGE_BYTES

MANY_TENSORS = 500
"""From so many on, torch's work for each one counts beside their bytes."""

_MOST_BITS = 128
_ALWAYS_LOADED = frozenset({type(None), bool, float, str})


def write_file(file: Path, content: Any) -> str:
    """Its checksum, once it is on disk and known to load."""
    survey = _Survey(content)
    if len(survey.small) >= MANY_TENSORS:
        views = _packed(survey.small.values())
        content = with_tensors(content, lambda tensor: views.get(id(tensor), tensor))
    # Through a file object, since only then does torch pass on what the disk said.
    with file.open("wb") as stream, _without_zip_checksums(), _paused_if(survey.count >= MANY_TENSORS):
        torch.save(content, stream)
    with syncing(file):
        # Before this one can push an older one out.
        survey.load_samples()
        return digest(file)


def load_file(file: Path) -> dict[str, Any]:
    """Its checksum has matched, so no failure here is a sign of damage."""

    def load(_: Path) -> dict[str, Any]:
        content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return content

    try:
        return read_patiently(file, load)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file)) or "what busrun never saves"
        raise Unreadable(f"{file} is refused, since it has {names}, which could run code.") from None
    except (*MISSING, RuntimeError) as error:
        raise Unreadable(f"cannot load {file}: {error}. Nothing was changed.") from error


def with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The same containers with each plain tensor changed. Those that hold only scalars are not copied."""
    kind = type(value)
    if kind is torch.Tensor:
        return change(value)
    if kind is dict and _may_hold_tensors(value.values()):
        return {key: with_tensors(item, change) for key, item in value.items()}
    if kind in (list, tuple) and _may_hold_tensors(value):
        return kind([with_tensors(item, change) for item in value])
    return value


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their values in a row. They have one dtype."""
    return torch.cat([each if each.ndim == 1 else each.reshape(-1) for each in tensors])


def _may_hold_tensors(items: Iterable[Any]) -> bool:
    return not {torch.Tensor, dict, list, tuple}.isdisjoint(map(type, items))


class _Survey:
    """The small tensors in a content, and whatever else has to be loaded to know that all of it loads."""

    def __init__(self, content: Any) -> None:
        self.count = 0
        self.small: dict[int, torch.Tensor] = {}
        self._samples: list[Any] = []
        self._dtypes: set[torch.dtype] = set()
        self._look_at([content])

    def load_samples(self) -> None:
        """torch takes longer to load a tensor than to save it, and one of a dtype tells as much."""
        blanks = [torch.empty(1, dtype=dtype, device="cpu") for dtype in self._dtypes]
        stream = io.BytesIO()
        torch.save([self._samples, blanks, list(_packed([each.clone() for each in blanks]).values())], stream)
        stream.seek(0)
        try:
            torch.load(stream, weights_only=True)
        except pickle.UnpicklingError:
            names = ", ".join(sorted({type(each).__qualname__ for each in self._samples}))
            raise Unreadable(f"it could not be loaded again safely, for a value of one of the types {names}") from None

    def _look_at(self, items: Any) -> None:
        kinds = set(map(type, items))
        if kinds <= _ALWAYS_LOADED or (kinds == {int} and max(map(int.bit_length, items)) <= _MOST_BITS):
            return
        for item in items:
            kind = type(item)
            if kind is torch.Tensor and _is_ordinary(item):
                self.count += 1
                self._dtypes.add(item.dtype)
                if 0 < item.nbytes < LARGE_BYTES and item.is_contiguous():
                    self.small[id(item)] = item
            elif kind is dict:
                self._look_at(item)
                self._look_at(item.values())
            elif kind is list or kind is tuple:
                self._look_at(item)
            elif kind not in _ALWAYS_LOADED and not (kind is int and item.bit_length() <= _MOST_BITS):
                self._samples.append(item)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)


class _View:
    """Pickled as torch pickles a view, so that plain `torch.load` gives a tensor."""

    __slots__ = ("_recipe",)

    def __init__(self, recipe: tuple[Any, ...]) -> None:
        self._recipe = recipe

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return self._recipe


def _packed(tensors: Iterable[torch.Tensor]) -> dict[int, _View]:
    """By `id`, views of one storage for each dtype, which is one record in the file and not thousands."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    views = {}
    for members in by_dtype.values():
        try:
            rebuild, (storage, offset, _, _, *rest) = joined(members).__reduce_ex__(2)
        except RuntimeError:
            # A dtype that torch cannot join.
            continue
        # Pickle writes a tuple that it has met before as a reference.
        layouts: dict[Any, tuple[Any, ...]] = {}
        for tensor in members:
            layout = tuple(tensor.shape), tensor.stride()
            views[id(tensor)] = _View((rebuild, (storage, offset, *layouts.setdefault(layout, layout), *rest)))
            offset += tensor.numel()
    return views


def _paused_if(has_many: bool) -> contextlib.AbstractContextManager[None]:
    """Pickle keeps several tuples for each tensor until it is done."""
    return collection_paused() if has_many else contextlib.nullcontext()


def _without_zip_checksums() -> contextlib.AbstractContextManager[object]:
    """torch never reads them, and they take far longer than the manifest's.

    In older releases the setting is not per thread, and would reach the user's own `torch.save`.
    """
    if torch.__version__ < "2.13":
        return contextlib.nullcontext()
    from torch.utils.serialization import config

    return config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined,no-any-return]
