import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from bench.workloads import list_listening_addresses
from fastseg.parallel.processes import ProcessScheduler
from fastseg.parallel.schedulers import ThreadScheduler, WorkerLostError


@contextmanager
def start_scheduler(warm_up=lambda: None):
    with ProcessScheduler(ThreadScheduler(2)) as scheduler:
        scheduler.start_processes(warm_up, wait=True)
        yield scheduler


def get_worker_pids(scheduler):
    return set(scheduler.map_tasks(lambda _: os.getpid(), range(20)))


def test_workers_open_no_port_and_exit_on_close():
    initial_listeners = set(list_listening_addresses(os.getpid()))
    with start_scheduler() as scheduler:
        pids = get_worker_pids(scheduler)
        assert set(list_listening_addresses(os.getpid())) <= initial_listeners
    assert os.getpid() not in pids
    assert not any(map(psutil.pid_exists, pids))


def test_workers_start_while_another_thread_runs_and_execute_warm_up():
    release = threading.Event()
    threading.Thread(target=release.wait, daemon=True).start()
    with start_scheduler(lambda: os.environ.update(IS_WARM="yes")) as scheduler:
        assert scheduler.map_tasks(os.getenv, ["IS_WARM"] * 8) == ["yes"] * 8
    release.set()
    assert "IS_WARM" not in os.environ


def test_tasks_are_retried_after_worker_death(tmp_path):
    def kill_once(item):
        if item == 10 and not (tmp_path / str(item)).exists():
            (tmp_path / str(item)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return -item

    with start_scheduler() as scheduler:
        assert scheduler.map_tasks(kill_once, range(20)) == [-item for item in range(20)]


def test_task_that_always_kills_its_worker_raises_worker_lost():
    with start_scheduler() as scheduler:
        with pytest.raises(WorkerLostError):
            scheduler.map_tasks(lambda item: item or os._exit(1), range(4))
        assert scheduler.map_tasks(abs, [-1, -2]) == [1, 2]


@pytest.mark.parametrize("warm_up", [lambda: 1 / 0, lambda: os._exit(1)])
def test_tasks_stay_on_threads_if_warm_up_fails(warm_up):
    with start_scheduler(warm_up) as scheduler:
        assert get_worker_pids(scheduler) == {os.getpid()}


def test_tasks_stay_on_threads_in_daemonic_process(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with start_scheduler() as scheduler:
        assert get_worker_pids(scheduler) == {os.getpid()}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_busy_workers_of_unguarded_script_exit_with_parent(tmp_path, signal_number):
    (tmp_path / "script.py").write_text("""
import os, signal, time
from fastseg.parallel.processes import ProcessScheduler, ThreadScheduler

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
with ProcessScheduler(ThreadScheduler(2)) as scheduler:
    scheduler.start_processes(lambda: None, wait=True)
    scheduler.map_tasks(lambda _: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(600)), range(2))
""")
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert len({parent.pid, int(parent.stdout.readline()), int(parent.stdout.readline())}) == 3
        # CPython defers a signal that arrives just before it blocks on a lock, until the next one.
        for _ in range(2):
            parent.send_signal(signal_number)
            with suppress(subprocess.TimeoutExpired):
                parent.wait(timeout=10)
        # The pipe reaches end-of-file only when every process that inherited it has exited.
        assert parent.communicate(timeout=60)[0] == b""
