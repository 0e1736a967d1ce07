"""The `doctor` verb."""

import os
import platform
import re
from dataclasses import dataclass

from tfrecords_tools.common.errors import InputError
from tpu_training import engines
from tpu_training.engines import host
from tpu_training.engines.base import JAX_TPU_INSTALL_HINT

REPORTED_PACKAGES = ("tpu-training", *host.TENSORFLOW_PACKAGES, "keras", "jax", "jaxlib", "libtpu", "numpy", "gcsfs")


@dataclass(repr=False)
class Diagnosis:
    engine: str | None
    tpu_chips: int
    versions: dict[str, str]
    conflicts: list[str]

    @property
    def advice(self) -> list[str]:
        lacks_tensorflow = self.versions.keys().isdisjoint(host.TENSORFLOW_PACKAGES) and not host.has_accelerator()
        return ["On a CPU, TensorFlow is faster than JAX. Install tensorflow-cpu."] if lacks_tensorflow else []

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Engine and devices: {self.engine or 'none'}",
                f"TPU chips on this host: {self.tpu_chips}",
                f"Versions: {', '.join(f'{name} {version}' for name, version in self.versions.items())}",
                *([f"Conflict: {conflict}" for conflict in self.conflicts] or ["No conflicts."]),
                *self.advice,
            ]
        )


def _has_other_libtpu(installed_version: str | None) -> bool:
    """Installing `jax[tpu]` replaces the release that tensorflow-tpu pins."""
    pinned = re.search(r"libtpu\s*\(?==([\d.]+)", " ".join(host.get_package_requirements("tensorflow-tpu")))
    return bool(pinned and installed_version and installed_version != pinned[1])


def doctor() -> Diagnosis:
    """What this machine can do, and what stands in the way."""
    versions = {"python": platform.python_version()} | {
        name: version for name in REPORTED_PACKAGES if (version := host.get_package_version(name))
    }
    builds, conflicts, engine = [name for name in host.TENSORFLOW_PACKAGES if name in versions], [], None
    # Kaggle's TPU image has tensorflow beside tensorflow-cpu. That does no harm where JAX drives the devices.
    needs_its_devices = "tensorflow-tpu" in builds or (host.has_accelerator() and not host.should_use_tpu())
    if len(builds) > 1 and needs_its_devices:
        conflicts.append(f"{' and '.join(builds)} overwrite each other's files. Uninstall them all, then install one.")
    if "tensorflow-tpu" in builds and (host.count_pod_hosts() > 1 or _has_other_libtpu(versions.get("libtpu"))):
        conflicts.append(
            "tensorflow-tpu runs on one host only, and only with the libtpu that it was installed with. "
            f"For JAX: {JAX_TPU_INSTALL_HINT} For TensorFlow: install tensorflow-tpu again."
        )
    conflicts += [
        f"{name} is no longer maintained, and tpu-training replaces it. Uninstall it."
        for name in ("tensorflow-addons", "efficientnet")
        if host.get_package_version(name)
    ]
    if (hosts := host.count_hosts()) > 1:  # Starting the engine would wait for all of them.
        unstarted = f"{os.environ.get('KERAS_BACKEND')}, on {hosts} hosts (not started here)"
        return Diagnosis(unstarted, host.count_tpu_chips(), versions, conflicts)
    try:
        engine = engines.get_engine()
        if engine.device_kind == "cpu" and host.has_accelerator():
            conflicts.append(
                f"{engine.name} does not see this host's GPU. Install 'tensorflow[and-cuda]' or 'jax[cuda12]'."
            )
    except InputError as error:
        conflicts.append(str(error))
    return Diagnosis(str(engine) if engine else None, host.count_tpu_chips(), versions, conflicts)
