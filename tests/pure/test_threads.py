import threading
import weakref

from busrun.threads import JobThread


def test_jobs_that_have_piled_up_come_together_and_none_is_kept_once_it_is_done():
    class Job:
        pass

    alive, piles = weakref.WeakSet(), []
    thread = JobThread("jobs", lambda jobs: piles.append([len(alive) for _ in jobs]))
    for _ in range(3):
        alive.add(job := Job())
        thread.submit(job)
    del job
    thread.close()
    thread.start()
    thread.finish()
    assert [each for each in piles if each] == [[3, 2, 1]]


def test_an_idle_thread_is_called_with_no_jobs():
    called = threading.Event()
    thread = JobThread("jobs", lambda jobs: list(jobs) or called.set(), idle_seconds=0.01)
    thread.start()
    assert called.wait(10)
    thread.finish()
    assert not thread.is_alive()
