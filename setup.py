"""The dependencies. Each of onnxruntime, OpenCV and faiss has several builds that own the same files.

One that is already installed is kept. TensorFlow is no dependency: pyproject.toml has an extra for each build.
"""

import sysconfig
from importlib import metadata

from setuptools import setup


def select_build(default: str, *others: str) -> str:
    # pip hides installed packages from a build, so look in the interpreter's own directory.
    directories = [sysconfig.get_path("platlib")]
    return next((name for name in others if any(metadata.distributions(name=name, path=directories))), default)


opencv = select_build(
    "opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"
)

setup(
    install_requires=[
        "ai-edge-litert>=2.1; sys_platform != 'darwin' or platform_machine != 'x86_64'",
        f"{select_build('faiss-cpu', 'faiss-gpu', 'faiss-gpu-cu12')}>=1.9",
        "filelock>=3.13",
        "fsspec>=2024.12",
        "gcsfs>=2024.12",  # Earlier ones ignore mode="create", which a gallery's commit needs.
        "google-crc32c>=1.5",
        "huggingface-hub>=0.25",
        "jax>=0.7",
        "jinja2>=3.1",
        "keras>=3.13",
        "matplotlib>=3.8",
        "numpy>=1.26,<2.6",  # TensorFlow, up to 2.22 at least, fails to import with 2.6.
        f"{select_build('onnxruntime', 'onnxruntime-gpu')}>=1.19",
        f"{opencv}>=4.11",
        "openpyxl>=3.1",
        "pandas>=2.2",
        "pi-heif>=0.22",  # It only decodes, under the LGPL. pillow-heif's encoder is under the GPL.
        "pillow>=11.3",
        "platformdirs>=4",
        "protobuf>=4.25",
        "pyarrow>=15",
        "pydantic>=2.7",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
        "scipy>=1.12",
        "simplejpeg>=1.8",
        "tensorboard>=2.19",
        "threadpoolctl>=3.5",
        "typer>=0.15",
    ]
)
