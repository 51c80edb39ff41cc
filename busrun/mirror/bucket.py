"""One worker's folder in a bucket, through fsspec. Nothing there is renamed or, but for a heartbeat, written twice."""

import contextlib
import posixpath
import re
from pathlib import Path

import fsspec

from busrun.checkpoint.manifest import check_format
from busrun.mirror.index import Index
from busrun.protocol.errors import BusrunError
from busrun.protocol.model import Invalid

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_MOST_INDEX_BYTES = 256 * 1024**2


class Bucket:
    def __init__(self, url: str, folder: str) -> None:
        try:
            self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            extra = _EXTRAS.get(url.partition(":")[0])
            raise BusrunError(f"it needs a library: pip install 'busrun[{extra}]'" if extra else str(error)) from None
        except ValueError as error:
            raise BusrunError(f"{error}. It takes a URL such as s3://bucket/folder or file:///folder") from None
        self._root = posixpath.join(root, folder)

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files under it, by their paths from it."""
        home = self._path(folder)
        try:
            # By default, a folder that cannot be read passes for an empty one. Buckets have a `find` of their own.
            found = self._files.find(home, detail=True, **({} if self._files.async_impl else {"on_error": "raise"}))
        except FileNotFoundError:
            return {}
        return {posixpath.relpath(path, home): each["size"] for path, each in found.items()}

    def read(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(path)))
        return None

    def write(self, path: str, content: bytes) -> None:
        self._files.pipe_file(self._with_folder(path), content)

    def upload(self, file: Path, path: str) -> None:
        # By default, s3fs has up to 500 MB in memory at once. S3 takes at most 10,000 parts.
        parts = {"chunksize": max(2**24, file.stat().st_size // 9000), "max_concurrency": 4}
        self._files.put_file(str(file), self._with_folder(path), **(parts if "s3" in self._files.protocol else {}))

    def download(self, path: str, file: Path) -> None:
        self._files.get_file(self._path(path), str(file))

    def copy(self, source: str, path: str) -> None:
        self._files.cp_file(self._path(source), self._with_folder(path))

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._path(path))
        # A bucket has no folders, and any other refuses to remove one that has files.
        while not self._files.async_impl and "/" in path:
            path = posixpath.dirname(path)
            with contextlib.suppress(OSError, NotImplementedError):
                self._files.rmdir(self._path(path))

    def read_index(self) -> tuple[int, Index | None]:
        """The highest number in use, and the newest index that is whole."""
        sizes = self.sizes("index")
        numbers = sorted(int(match[1]) for each in sizes if (match := re.fullmatch(r"([0-9]{12})\.json", each)))
        problem = None
        for number in reversed(numbers):
            path = _index_path(number)
            if sizes[posixpath.basename(path)] > _MOST_INDEX_BYTES:
                raise BusrunError(f"its {path} is too large to be an index")
            if (content := self.read(path)) is None:
                # Its writer has just replaced it.
                return self.read_index()
            try:
                index = Index.from_json(content)
            except Invalid as error:
                problem = problem or f"its {path} is damaged ({error})"
            else:
                check_format(Path(path), index.format)
                return numbers[-1], index
        # A first index that was cut short listed nothing.
        if problem and numbers != [1]:
            raise BusrunError(problem)
        return max(numbers, default=0), None

    def add_index(self, number: int, index: Index) -> None:
        """Raises FileExistsError if another writer was first."""
        self._files.pipe_file(self._with_folder(_index_path(number)), index.to_json().encode(), mode="create")
        for name in self.sizes("index"):
            if f"index/{name}" < _index_path(number):
                self.delete(f"index/{name}")

    def _path(self, path: str) -> str:
        return posixpath.join(self._root, path)

    def _with_folder(self, path: str) -> str:
        # For s3fs, that would make a bucket whose name is mistyped.
        if not self._files.async_impl:
            self._files.makedirs(posixpath.dirname(self._path(path)), exist_ok=True)
        return self._path(path)


def _index_path(number: int) -> str:
    return f"index/{number:012d}.json"
