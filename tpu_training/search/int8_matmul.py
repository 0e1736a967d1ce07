"""8-bit integer matrix products, which NumPy lacks. On a CPU they are about twice as fast as float32."""

import functools
import os
from typing import Any

import numpy as np

# Serialised, because the onnx package needs a newer protobuf than TensorFlow 2.19 allows. Its text form is:
# <ir_version: 8, opset_import: ["": 13]>
# g (uint8[m, k] a, int8[k, n] b, uint8 z) => (int32[m, n] c) { c = MatMulInteger(a, b, z) }
_MATMUL_ONNX_MODEL = bytes.fromhex(
    "08083a740a1d0a01610a01620a017a120163220d4d61744d756c496e74656765723a001201675a150a016112100a0e0802120a0a0312016d"
    "0a0312016b5a150a016212100a0e0803120a0a0312016b0a0312016e5a0b0a017a12060a040802120062150a016312100a0e0806120a0a03"
    "12016d0a0312016e42040a00100d"
)


def matmul_int8(unsigned: np.ndarray, signed: np.ndarray, zero_point: int) -> np.ndarray:
    """Returns `(unsigned − zero_point) @ signed` in int32, from uint8 (m, k) and int8 (k, n), on one core."""
    (products,) = get_onnx_session().run(None, {"a": unsigned, "b": signed, "z": np.array(zero_point, np.uint8)})
    return products


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime sends usage data to Microsoft.
    import onnxruntime

    return onnxruntime


@functools.cache
def get_onnx_session() -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Callers have a thread for each core.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(_MATMUL_ONNX_MODEL, options, providers=["CPUExecutionProvider"])
