"""Lists what could not be placed on a GPU. Run it on TensorFlow's CUDA build, which knows its kernels without one."""

import functools
import json

import helpers
import numpy as np

from tpu_training import engines

helpers.get_engine(1)

import tensorflow as tf  # noqa: E402
from tensorflow.python.framework import kernels  # noqa: E402
from test_step import make_image_batch, make_image_step  # noqa: E402

from tpu_training.engines.base import CompiledProgram  # noqa: E402
from tpu_training.inference.engine_runner import EngineRunner, make_embedding_function, put_weights_on_devices  # noqa: E402
from tpu_training.models.networks import get_parameter_values  # noqa: E402
from tpu_training.search import knn  # noqa: E402

# Calls and control flow become other nodes before they are placed.
LOWERED = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf", "Placeholder"}
faults, checked = set(), 0


@functools.cache
def list_kernels(op):
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def has_kernel(op, types, device):
    return any(
        all(types.get(each.name) in (None, *each.allowed_values.list.type) for each in kernel.constraint)
        for kernel in list_kernels(op)
        if kernel.device_type in (device, "DEFAULT" if device == "GPU" else device)
    )


def check_nodes(nodes, functions, is_compiled, title):
    global checked
    for node in nodes:
        types = {name: value.type for name, value in node.attr.items() if value.HasField("type")}
        checked += 1
        if node.op not in LOWERED and not has_kernel(node.op, types, "XLA_GPU_JIT" if is_compiled else "GPU"):
            faults.add(f"{title}: {node.op} {[tf.as_dtype(each).name for each in types.values()]}")
        for value in node.attr.values():
            if value.HasField("func") and value.func.name in functions:
                function = functions[value.func.name]
                must_compile = "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b
                check_nodes(function.node_def, functions, is_compiled or must_compile, title)


class Traced(Exception):
    pass


def make_checking_compiler(engine, title):
    """In place of `engine.compile`: its calls trace the program, check it, and stop."""

    def compile_program(program, state, *_, **__):
        def start(batch):
            for name, variable in state.tensors.items():
                if not has_kernel("VarHandleOp", {"dtype": variable.dtype.as_datatype_enum}, "GPU"):
                    faults.add(f"{title}: the variable {name} is {variable.dtype.name}")
            dealt = {name: engine._distribute_values(array) for name, array in batch.items()}
            index = engine._distribute_values(np.arange(engine.replica_count, dtype=np.int32))
            graph = engine.build_tf_function(program, state).get_concrete_function(dealt, index).graph.as_graph_def()
            check_nodes(graph.node, {each.signature.name: each for each in graph.library.function}, False, title)
            raise Traced

        return CompiledProgram(start)

    return compile_program


def check_action(engine, title, action):
    engine.compile_program = make_checking_compiler(engine, title)
    try:
        action()
    except Traced:
        return
    raise AssertionError(f"{title} compiled nothing")


def check_training(replicas, dtype, **settings):
    engine, title = helpers.get_engine(replicas), f"{replicas} replicas, {dtype}, {settings}"
    engine.uses_xla, engines.get_engine = replicas == 1, lambda: engine
    step = make_image_step(dtype, **settings)
    step.uses_loss_scaling = step.uses_rematerialisation = dtype == "mixed_float16"
    state = engine.create_device_state(step.build_initial_state(), step.layout)
    check_action(engine, title, lambda: engine.compile_program(step, state)(make_image_batch(step, replicas, 32)))
    values, pixels = (
        put_weights_on_devices(engine, get_parameter_values(step.model)),
        np.zeros((2 * replicas, 32, 32, 3), np.uint8),
    )
    check_action(
        engine,
        title,
        lambda: EngineRunner(engine, values, make_embedding_function(step.model, None), 2).predict_batch(pixels),
    )
    check_action(engine, title, lambda: knn.find_nearest_neighbours(np.eye(9), np.eye(9), 2, "engine"))
    engine.fast_dtype = "bfloat16"  # With the prefilter.
    check_action(engine, title, lambda: knn.find_nearest_neighbours(np.eye(9), np.ones((5001, 9)), 2, "engine"))


assert tf.test.is_built_with_cuda()
tf.function(lambda x: x + 1, jit_compile=True)(tf.ones(1))  # XLA lists its kernels once it has run.
assert not has_kernel("VarHandleOp", {"dtype": tf.int32.as_datatype_enum}, "GPU")
for count in (1, 2):
    for policy in ("float32", "mixed_float16", "mixed_bfloat16"):
        check_training(count, policy)
    check_training(
        count, "mixed_float16", backbone="vit_tiny_patch16_224", frozen_blocks=11, drop_path=0.1, pooling="layers"
    )
print(json.dumps({"checked": checked, "faults": sorted(faults)}))
