"""Running a list of jobs with one native call on each thread.

Each thread starts on its own range of a job's tasks, whose data is mostly in its cache, and then
helps with the others'. All wait for the job to end. Each task writes its own part of the result, so
the number of threads never changes it.
"""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from .ir import Code, Pointer, Value, llvm, type_of
from .jit import Job, Processor, compiled, whole

_CALL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_SHARES_PER_THREAD = 16
_COUNTER_SPACING = 8
"""A cache line each."""
_SPINS_PER_YIELD = 1024


def _fetch_add(counter: Pointer, amount: Value) -> Value:
    return replace(
        amount, raw=counter.code.raw.atomic_rmw("add", counter.raw, amount.raw, "acq_rel")
    )


def _write_driver(code: Code, processor: Processor) -> None:
    """In place of a range of tasks, it takes the thread's number and the number of jobs."""
    thread, threads = code.begin, code.size("threads")
    with code.loop(0, code.end) as index:
        job = code.array("jobs", np.int64) + index * 4
        kernel, arguments, tasks, share = (job[field] for field in range(4))
        signature = llvm.FunctionType(llvm.VoidType(), [tasks.type.raw] * 3)
        function = code.raw.inttoptr(kernel.raw, signature.as_pointer())
        done = code.array("counters", np.int64) + index * (threads + 1) * _COUNTER_SPACING
        with code.loop(thread, thread + threads) as turn:
            owner = turn % threads
            first, last = tasks * owner // threads, tasks * (owner + 1) // threads
            taken = done + (owner + 1) * _COUNTER_SPACING
            with code.forever() as after:
                code.leave_unless((begin := first + _fetch_add(taken, share)) < last, after)
                end = (begin + share).at_most(last)
                code.raw.call(function, [arguments.raw, begin.raw, end.raw])
                _fetch_add(done, end - begin)
        spins = code.variable(code.index(1))
        with code.forever() as after:
            finished = code.raw.load_atomic(done.raw, "acquire", 8, typ=tasks.type.raw)
            code.leave_unless(replace(tasks, raw=finished) < tasks, after)
            spins.set(spins.value + 1)
            if os.name == "posix":  # The thread that is waited for may need this core.
                with code.when(spins.value % _SPINS_PER_YIELD < 1):
                    code.call("sched_yield", type_of(np.int32))


def run_here(job: Job) -> None:
    """On this thread alone, whose cache then holds the result."""
    _CALL(job.kernel.address)(job.arguments.ctypes.data, 0, job.tasks)


class Batch:
    def __init__(
        self, jobs: Sequence[Job], processor: Processor, threads: int, pool: ThreadPoolExecutor
    ) -> None:
        self._jobs, self._threads, self._pool = jobs, threads, pool
        shares = 1 if threads == 1 else threads * _SHARES_PER_THREAD
        table = [
            (j.kernel.address, j.arguments.ctypes.data, j.tasks, max(j.tasks // shares, 1))
            for j in jobs
        ]
        self._counters = np.zeros(len(jobs) * (threads + 1) * _COUNTER_SPACING, np.int64)
        driver = compiled(_write_driver, processor)
        self._driver = driver.bind(
            len(jobs), jobs=whole(table, np.int64), counters=whole(self._counters), threads=threads
        )
        self._function, self._address = _CALL(driver.address), self._driver.arguments.ctypes.data

    def _work(self, thread: int) -> None:
        self._function(self._address, thread, len(self._jobs))

    def __call__(self) -> None:
        self._counters.fill(0)
        helpers = [self._pool.submit(self._work, thread) for thread in range(1, self._threads)]
        try:
            self._work(0)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
