"""The thread that owns the device and runs the scheduler's steps.

Python raises KeyboardInterrupt only in the main thread, so here no step is ever cut short.
"""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from axllm.base.errors import AxllmError
from axllm.device.drivers.process import inside_driver, release_postponed
from axllm.scheduler.scheduler import Scheduler
from axllm.scheduler.task import AnyTask

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class Worker:
    """Its methods are safe in any thread, in a signal handler and in a finalizer."""

    def __init__(self, scheduler: Scheduler, release_device: Callable[[], None]) -> None:
        self._scheduler, self._release_device = scheduler, release_device
        self._inbox: SimpleQueue[Sequence[AnyTask]] = SimpleQueue()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="axllm-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def refuse_forked_child(self) -> None:
        if self.in_forked_child:
            raise AxllmError(
                "This model was loaded before the process forked, and only the parent can use it. "
                "Load it in the child instead, or start the child with multiprocessing's 'spawn' method."
            )

    def check_usable(self) -> None:
        self.refuse_forked_child()
        if self._closed:
            raise AxllmError("This model is closed.")

    def submit(self, tasks: Sequence[AnyTask]) -> None:
        """Tasks that are submitted together are planned together. Each is sent `Ended`, unless this raises."""
        self.check_usable()
        for task in tasks:
            task.meter.enqueue()
        self._inbox.put(tasks)
        self.check_usable()  # it may have closed meanwhile, and then nobody looks into the inbox

    def wake(self) -> None:
        """A task that was waiting for its caller may go on."""
        self._inbox.put(())

    def close(self) -> None:
        """Wait for the pass in progress, fail what is unfinished, and release the device."""
        if self.in_forked_child:
            return  # the device is the parent's
        self._closed = True
        self.wake()
        # A finalizer can run in our own thread, or in one that holds a device which we need in order to stop.
        if self._thread.is_alive() and threading.current_thread() is not self._thread and not inside_driver():
            self._thread.join()

    def _run(self) -> None:
        # So that the kernel gives these to the main thread, which then wakes up to handle them.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            while not self._closed:
                with release_postponed():
                    worked = self._scheduler.step()
                if not worked:
                    self._accept(self._inbox.get())
                while not self._inbox.empty() and not self._closed:
                    self._accept(self._inbox.get())
        finally:
            self._closed = True
            self._shut_down()

    def _accept(self, tasks: Sequence[AnyTask]) -> None:
        for task in tasks:
            self._scheduler.add(task)

    def _shut_down(self) -> None:
        unstarted: list[AnyTask] = []
        while not self._inbox.empty():
            unstarted += self._inbox.get()
        try:
            self._release_device()
        finally:
            self._scheduler.end_all("This model was closed during the request.", unstarted)
