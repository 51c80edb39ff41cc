"""Becomes a command that cannot change the files around it: `python -I -S confine.py HOW SCRATCH COMMAND...`.

It runs as a script and imports only the standard library, since a process with threads cannot enter a user namespace.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

FILES = "live/files"
"""In the scratch directory: what the command has written."""
WORK = "overlay-work"
CANNOT = 125

# The kernel's own, and where the sockets of services are, which cannot be reached through an overlay.
_NOT_COVERED = {Path("/proc"), Path("/sys"), Path("/dev"), Path("/run")}
_MOST_COPIED_BYTES = 256 * 1024**2
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
# Writing, removing, making, moving and truncating. Reading and running are not handled, and so stay allowed.
_LANDLOCK_WRITES = 0b111_1111_1111_0010
_LANDLOCK_WITH_TRUNCATE = 3

_libc = ctypes.CDLL(None, use_errno=True)


def to_cover(top: Path, mounts: Collection[Path], children: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """The largest directories with no mount inside. An overlay would hide that, and so is refused to a plain user."""
    if top in _NOT_COVERED:
        return
    if top != top.parent and not any(top in each.parents for each in mounts):
        yield top
        return
    for child in children(top):
        yield from to_cover(child, mounts, children)


def overlay(scratch: Path, command: list[str]) -> None:
    """Everything is read-only, under layers that take the writes. So a layer that cannot be made does no harm."""
    here = Path.cwd()
    was_writable, mounts = os.access(here, os.W_OK), _mount_points()
    covered = list(to_cover(Path("/"), mounts, _directories_in))
    if _is_system(here):
        covered.append(here)
    named = [Path(each) for text in (*command, *os.environ.values()) for each in re.findall(r"(?:^|=)(/[^:]+)", text)]
    likely = {Path(os.path.realpath(each)) for each in (here, Path(tempfile.gettempdir()), *named)}
    above_mounts = {parent for each in mounts for parent in each.parents[:-1] if not _is_system(parent)}
    # Before the namespace, in which all other owners look alike.
    _prepare_layers(scratch / FILES, covered, likely)
    split = [each for each in sorted(likely & above_mounts) if os.access(each, os.W_OK)]

    _enter_namespace()
    _mount("none", Path("/"), None, _MS_REC | _MS_PRIVATE)
    _mount(str(scratch), scratch, None, _MS_BIND)
    _set_read_only(Path("/"), True, _AT_RECURSIVE)
    _set_read_only(scratch, False)
    for each in ("/proc", "/dev/shm", "/dev/mqueue"):
        with contextlib.suppress(OSError):
            _set_read_only(Path(each), False)
    # From in there it stays in reach when a layer has covered its path.
    os.chdir(scratch)
    for directory in split:
        _cover_around_mounts(directory)
    for number, directory in enumerate(covered):
        with contextlib.suppress(OSError):
            _cover(directory, directory, Path(FILES, *directory.parts[1:]), Path(WORK, str(number)))
    _mount(".", scratch, None, _MS_BIND)
    os.chdir(here)
    if was_writable:
        tempfile.TemporaryFile(dir=here).close()


def landlock(scratch: Path) -> None:
    """Writes outside the scratch directory fail."""
    if _call("Landlock", _syscall(_LANDLOCK_CREATE, None, 0, 1)) < _LANDLOCK_WITH_TRUNCATE:
        raise OSError(0, "Landlock is older than Linux 6.2's")
    rules = _call("Landlock", _syscall(_LANDLOCK_CREATE, struct.pack("Q", _LANDLOCK_WRITES), 8, 0))
    for path in (scratch, "/dev", "/proc"):
        beneath = struct.pack("=Qi", _LANDLOCK_WRITES, os.open(path, os.O_PATH))
        _call("Landlock", _syscall(_LANDLOCK_ADD, rules, 1, beneath, 0))
    _call("prctl", _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _call("Landlock", _syscall(_LANDLOCK_RESTRICT, rules, 0))


def _is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, _NOT_COVERED))


def _prepare_layers(files: Path, covered: list[Path], likely: set[Path]) -> None:
    """A plain user's overlay cannot copy a directory of another owner's, so those above likely outputs are made now."""
    wanted = set(covered)
    for path in likely if os.geteuid() else ():
        wanted |= {each for each in (path, *path.parents) if any(map(each.is_relative_to, covered))}
    for directory in sorted(wanted):
        with contextlib.suppress(OSError):
            status, layer = directory.stat(), files.joinpath(*directory.parts[1:])
            if stat.S_ISDIR(status.st_mode) and not os.path.lexists(layer):
                layer.mkdir(parents=True)
                layer.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNS):
        _call("a user namespace", _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)


def _cover_around_mounts(directory: Path) -> None:
    """Its own small files are copied under the layer. All else is mounted again, read-only until it is covered."""
    name = hashlib.sha256(bytes(directory)).hexdigest()[:16]
    lower, upper = Path(WORK, f"{name}.lower"), Path(f"{FILES}-beside-mounts", name)
    for each in (lower, upper):
        each.mkdir(parents=True, exist_ok=True)
    original, to_mount, room = Path(f"/proc/self/fd/{os.open(directory, os.O_PATH)}"), [], _MOST_COPIED_BYTES
    for path in sorted(original.iterdir()):
        # Others may be deleting files meanwhile.
        with contextlib.suppress(FileNotFoundError):
            size = path.lstat().st_size
            if path.is_symlink() or (path.is_file() and size <= room and os.access(path, os.R_OK)):
                with contextlib.suppress(PermissionError):
                    shutil.copy2(path, lower / path.name, follow_symlinks=False)
                    room -= size
                    continue
            (Path.mkdir if path.is_dir() else Path.touch)(lower / path.name)
            to_mount.append(path)
    _cover(directory, lower, upper, Path(WORK, name))
    for path in to_mount:
        with contextlib.suppress(FileNotFoundError):
            _mount(str(path), directory / path.name, None, _MS_BIND | _MS_REC)


def _cover(directory: Path, lower: Path, upper: Path, work: Path) -> None:
    work.mkdir(parents=True)
    # By descriptor, since a comma or a colon in a path would be read as part of the options.
    with contextlib.ExitStack() as opened:
        # Without `volatile`, the command's end would wait for a flush of the whole disk.
        options = ["userxattr", "volatile"]
        for key, path in (("lowerdir", lower), ("upperdir", upper), ("workdir", work)):
            opened.callback(os.close, descriptor := os.open(path, os.O_PATH))
            options.append(f"{key}=/proc/self/fd/{descriptor}")
        _mount("overlay", directory, "overlay", 0, ",".join(options))


def _mount_points() -> set[Path]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each))) for each in fields}


def _directories_in(directory: Path) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            return sorted(Path(each.path) for each in entries if each.is_dir(follow_symlinks=False))
    except OSError:
        return []


def _mount(source: str, target: Path, kind: str | None, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), bytes(target), kind and kind.encode(), ctypes.c_ulong(flags), options.encode()
    _call(f"mounting {target}", _libc.mount(*arguments))


def _set_read_only(path: Path, is_on: bool, flags: int = 0) -> None:
    change = struct.pack("4Q", is_on, not is_on, 0, 0)
    _call("mount_setattr", _syscall(_MOUNT_SETATTR, _AT_FDCWD, bytes(path), flags, change, len(change)))


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _call(what: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def main(how: str, scratch: str, *command: str) -> None:
    """With no command, it only tries."""
    try:
        if sys.platform != "linux":
            raise OSError(0, "this is not Linux")
        if how == "overlay":
            overlay(Path(scratch), list(command))
        else:
            landlock(Path(scratch))
    except OSError as error:
        print(f"{error.strerror}{f' in {error.filename}' if error.filename else ''}", file=sys.stderr)
        sys.exit(CANNOT)
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
