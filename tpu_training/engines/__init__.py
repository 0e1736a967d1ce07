"""What differs between TensorFlow and JAX: devices, gradients, collectives and compilation."""

import functools
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from tfrecords_tools.common.errors import InputError
from tpu_training.engines import host

if TYPE_CHECKING:
    from tpu_training.engines.base import Engine

STATUS_RUNNING, STATUS_DONE, STATUS_FAILED = range(3)
HEARTBEAT_SECONDS = 1.0


def import_engine_module() -> ModuleType:
    """The engine that matches Keras's backend."""
    try:
        host.import_quietly("keras")
    except (ImportError, ValueError, AttributeError) as error:  # The last, from a NumPy that is too new.
        raise InputError(f"Keras cannot load its backend ({error}). Mend its install, or set KERAS_BACKEND.") from None
    from tpu_training.engines.base import TPU_SETUP_HINTS  # It loads NumPy, which `--help` must not wait for.

    backend = importlib.import_module("keras").backend.backend()
    if backend not in TPU_SETUP_HINTS:
        raise InputError(f"KERAS_BACKEND must be tensorflow or jax, not {backend!r}.")
    return importlib.import_module(f"{__name__}.{backend}")


@functools.cache
def get_engine() -> "Engine":
    """The engine on all of this job's devices."""
    from tpu_training.engines.base import make_unreachable_tpu_error

    engine: Engine = import_engine_module().create_engine()
    if host.should_use_tpu() and engine.device_kind != "tpu":
        raise make_unreachable_tpu_error(engine.name, f"it finds only the {engine.device_kind.upper()}")
    return engine


def is_chief() -> bool:
    """Whether this host writes the job's files. A lone host does not start the engine to find out."""
    return host.count_hosts() == 1 or get_engine().is_chief


def broadcast_from_chief(value: int) -> int:
    """The writer's value, on every host."""
    return value if host.count_hosts() == 1 else get_engine().broadcast_from_chief(value)


def run_on_chief(work: Callable[[], object]) -> None:
    """One host does `work`, which must not use the engine, and the others wait for it."""
    if host.count_hosts() == 1:
        work()
        return
    failures: list[BaseException] = []

    def run_work() -> None:
        try:
            if get_engine().is_chief:
                work()
        except BaseException as error:
            failures.append(error)

    engine, thread = get_engine(), threading.Thread(target=run_work, daemon=True)
    thread.start()
    status = STATUS_RUNNING
    while status == STATUS_RUNNING:  # Many short waits: one long one would time out, and miss the writer's death.
        thread.join(HEARTBEAT_SECONDS)
        status = engine.broadcast_from_chief(
            STATUS_RUNNING if thread.is_alive() else STATUS_FAILED if failures else STATUS_DONE
        )
    if status == STATUS_FAILED:
        raise failures[0] if failures else InputError("The first host stopped with an error; its log has the cause.")
