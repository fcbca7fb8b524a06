"""Run jobs on the workers of a Dask cluster."""

import gc
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import pandas as pd
import torch
from distributed import Client, WorkerPlugin, as_completed, get_worker

from steerlens.errors import ModelError, warn
from steerlens.evaluation.planning import Job
from steerlens.models import Adapter, Model, adapt
from steerlens.models.loading import loader_of
from steerlens.models.user_hooks import user_hooks
from steerlens.storage.identity import ModelRecord

TASK_ROWS = 256
_PATIENCE = 10.0  # seconds without a result, after which the workers are counted
_NO_WORKERS = (
    "The Dask cluster has no workers, so this waits until one joins. "
    "If their jobs have reached their walltime, start more."
)


class _ModelHolder(WorkerPlugin):
    """Loads the model when a worker first needs it. Dask gives one to late workers too."""

    def __init__(self, load: Callable[[], Model], record: ModelRecord) -> None:
        self.name = f"steerlens-{uuid.uuid4().hex}"
        self._load, self._record = load, record
        self._adapter: Adapter | None = None

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()  # Each batch is sized for all the free memory.

    def teardown(self, worker: Any) -> None:
        self._adapter = None
        gc.collect()
        torch.cuda.empty_cache()

    def run(self, job: Job, batch_size: int | None) -> pd.DataFrame:
        with self._lock:
            # A nanny sets MKL_NUM_THREADS=1, which torch would put before the user's choice.
            if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
                torch.set_num_threads(max(int(threads), 1))
            self._adapter = self._adapter or self._checked(adapt(self._load()))
            return pd.concat(job.run(self._adapter, batch_size, lambda _: None))

    def _checked(self, adapter: Adapter) -> Adapter:
        here = ModelRecord.of(adapter).tried_on(adapter, self._record.trials)
        if changed := self._record.differences(here):
            raise ModelError(
                f"A worker's copy of the model computes something else than yours: it differs in "
                f"its {' and '.join(changed)}. Load yours afresh with load_model, or save it to "
                "a shared folder and load it from there."
            )
        return adapter


def run_on_workers(
    client: Client,
    adapter: Adapter,
    record: ModelRecord,
    jobs: Sequence[Job],
    batch_size: int | None,
) -> Iterator[pd.DataFrame]:
    """Yield tables as workers finish them. Dask reruns the work of a lost worker."""
    if user_hooks(adapter):
        raise ModelError(
            "Your own hooks cannot follow the model to a worker. Remove them, or drop client=."
        )
    if not (staffed := bool(client.nthreads())):
        warn(_NO_WORKERS)
    load = loader_of(adapter.model) or partial(cloudpickle.loads, cloudpickle.dumps(adapter.model))
    holder = _ModelHolder(load, record)
    client.register_plugin(holder)
    futures = [client.submit(_run, holder.name, job, batch_size, pure=False) for job in jobs]
    try:
        finished = as_completed(futures, loop=client.loop)
        while not finished.is_empty():
            next_look = time.monotonic() + _PATIENCE
            while not finished.has_ready() and time.monotonic() < next_look:
                time.sleep(0.02)
            if not finished.has_ready():
                had_workers, staffed = staffed, bool(client.nthreads())
                if had_workers and not staffed:
                    warn(_NO_WORKERS)
                continue
            future, staffed = next(finished), True
            yield future.result()
            future.release()
    finally:
        if client.status == "running":
            with suppress(OSError):  # A cluster that is lost has released everything.
                client.cancel(futures)
                client.unregister_worker_plugin(holder.name)


def _run(holder: str, job: Job, batch_size: int | None) -> pd.DataFrame:
    plugin: Any = get_worker().plugins[holder]
    return plugin.run(job, batch_size)
