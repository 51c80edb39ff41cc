"""Keeping a DataLoader's worker processes alive through a signal to the whole job.

torch ends a loader worker on any SIGTERM, and the training process then fails before it can write its checkpoint. A
script may start its loaders long before its block, so this holds from `import busrun` on, and must be quick to import.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Those that can mean preemption, but for the alarm, which a data set may use for time-outs of its own.
_NAMES = ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGURG")
_OF_NO_INTEREST = ("busrun-", "QueueFeederThread")
_shielded_pid: int | None = None

ANSWER_FILE, ANSWER_END = "busrun-stacks", b"\0"
"""For `busrun stack`, a worker writes its stacks into a file in memory, which the training process opens in /proc."""


def raise_shield() -> None:
    """From now on only the parent's SIGTERM ends this process, or the parent's death."""
    import signal
    import threading

    global _shielded_pid
    if _shielded_pid == os.getpid():
        return
    if sys.platform != "linux":
        # There is no way to ask who sent a signal, so the worker steps out of the group instead.
        os.setpgid(0, 0)
        return
    _shielded_pid = os.getpid()
    # Blocked, because torch installs a handler of its own after the fork.
    signal.pthread_sigmask(signal.SIG_BLOCK, preempting_signals())
    threading.Thread(target=_follow_parent, args=(os.getppid(),), name="busrun-shield", daemon=True).start()


def run_shielded(target: "Callable[..., object]", *arguments: object) -> None:
    """In a worker that was not forked."""
    raise_shield()
    target(*arguments)


def asking_signal() -> int:
    import signal

    return signal.SIGURG


def describe_threads(first: int | None) -> str:
    """The stacks of this process, but for busrun's own and those that multiprocessing always has."""
    import threading
    import traceback

    names = {each.ident: each.name for each in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != first)
    stacks = {thread: "".join(traceback.format_stack(frame)) for thread, frame in frames}
    return "".join(
        f"Thread {names.get(thread, thread)} (most recent call last):\n{stack}"
        for thread, stack in stacks.items()
        if not (names.get(thread, "").startswith(_OF_NO_INTEREST) or "multiprocessing/resource_sharer.py" in stack)
    )


def blocked_signals() -> set[int]:
    return preempting_signals() if _shielded_pid == os.getpid() else set()


def preempting_signals() -> set[int]:
    import signal

    return {signal.Signals[name] for name in _NAMES}


def _follow_parent(parent: int) -> None:
    import multiprocessing
    import signal
    import threading

    # Under a fork server, the process that has asked for this one is not the parent.
    owner = multiprocessing.parent_process()
    owner = owner if owner and _is_from_fork_server() else None
    trainer, answers = owner.pid if owner else parent, _open_answers()
    while os.getppid() == parent and (owner is None or owner.is_alive()):
        received = signal.sigtimedwait(preempting_signals(), 0.5)
        number = received.si_signo if received and received.si_pid == trainer else None
        if number == signal.SIGTERM:
            break
        if number == asking_signal() and answers is not None:
            stacks = describe_threads(threading.main_thread().ident)
            os.pwrite(answers, stacks.encode(errors="backslashreplace") + ANSWER_END, 0)
    os._exit(0)


def _open_answers() -> int | None:
    try:
        return os.memfd_create(f"{ANSWER_FILE}-{os.getpid()}")
    except (OSError, AttributeError):
        return None


def _is_from_fork_server() -> bool:
    return "busrun.fork_server" in sys.modules


def start_method(context: object = None) -> str:
    """Of a multiprocessing context, or else of the process."""
    import multiprocessing

    # Asking for the default without `allow_none` would fix it, and the script may yet choose another.
    chosen = (context or multiprocessing).get_start_method(allow_none=True)  # type: ignore[attr-defined]
    return str(chosen or multiprocessing.get_all_start_methods()[0])


def shield_fork_server() -> None:
    """Where that starts loader workers, as it does from Python 3.14 on. It has no effect on one that runs already."""
    if start_method() == "forkserver":
        from multiprocessing import forkserver

        # It has no public way to add to the list.
        modules = vars(forkserver)["_forkserver"]._preload_modules
        forkserver.set_forkserver_preload([*dict.fromkeys([*modules, "busrun.fork_server"])])


def _after_fork() -> None:
    if _shielded_pid == os.getppid():
        import signal

        # A data set's own child has no thread that would hear the signals.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, preempting_signals())
        return
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    if frame:
        raise_shield()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
