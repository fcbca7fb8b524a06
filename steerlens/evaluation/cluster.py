"""Run a sweep's jobs on the workers of a Dask cluster."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cloudpickle
import pandas as pd
from distributed import Client, WorkerPlugin, as_completed, get_worker

from steerlens.engine import Engine
from steerlens.engine.runner import has_hooks
from steerlens.errors import ModelError
from steerlens.evaluation.jobs import Job
from steerlens.evaluation.manifest import ModelRecord
from steerlens.models import Adapter, Model, adapt
from steerlens.models.loading import loader_of

_TASK_ROWS = 256


class _ModelHolder(WorkerPlugin):
    """Loads the model when a worker first needs it. Dask gives one to late workers too."""

    idempotent = True

    def __init__(self, load: Callable[[], Model], record: ModelRecord) -> None:
        self.name = "steerlens-" + hashlib.sha256(repr(record).encode()).hexdigest()[:16]
        self._load, self._record = load, record
        self._adapter: Adapter | None = None

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()  # Hooks make a model unsafe to share between threads.

    def run(self, job: Job, batch_size: int | None) -> pd.DataFrame:
        with self._lock:
            self._adapter = self._adapter or adapt(self._load())
            if not self._record.matches(ModelRecord.of(self._adapter)):
                raise ModelError(
                    "A worker's copy of the model computes something else than yours. Load yours "
                    "afresh with load_model, or save it to a shared folder and load it from there."
                )
            return pd.concat(job.run(Engine(self._adapter, job.settings.sampling, batch_size)))


def run_on_cluster(
    client: Client,
    adapter: Adapter,
    record: ModelRecord,
    jobs: Sequence[Job],
    batch_size: int | None,
) -> Iterator[pd.DataFrame]:
    """Yield tables of generations as workers finish them. Dask reruns the work of a lost worker."""
    if has_hooks(adapter):
        raise ModelError(
            "Your own hooks cannot follow the model to a worker. Remove them, or drop client=."
        )
    load = loader_of(adapter.model) or partial(cloudpickle.loads, cloudpickle.dumps(adapter.model))
    holder = _ModelHolder(load, record)
    client.register_plugin(holder)
    futures = [
        client.submit(_run, holder.name, task, batch_size, pure=False)
        for job in jobs
        for task in job.split(batch_size or _TASK_ROWS)
    ]
    try:
        for future in as_completed(futures):
            yield future.result()
            future.release()
    finally:
        client.cancel(futures)


def _run(holder: str, job: Job, batch_size: int | None) -> pd.DataFrame:
    plugin: Any = get_worker().plugins[holder]
    return plugin.run(job, batch_size)
