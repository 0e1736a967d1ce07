"""Loading an export as its users will, and comparing its vector with `embed`'s. A converter can fail in silence."""

import io
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.reader import NO_BOX
from tpu_training.data.pixels import crop_and_resize
from tpu_training.engines import host
from tpu_training.models.networks import compute_normalized_embeddings
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.search.int8_matmul import import_onnxruntime

MIN_COSINE, TEST_IMAGE_SCALES = 0.999, (1.7, 2.3)


@dataclass
class ExportChecker:
    network: keras.Model
    frame: Preprocessing

    def __post_init__(self) -> None:
        height, width = (np.array([self.frame.height, self.frame.width]) * TEST_IMAGE_SCALES).astype(int).tolist()
        noise = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
        image, buffer = Image.fromarray(noise).resize((width, height)), io.BytesIO()
        image.save(buffer, "PNG")
        self._pixels, self._content = np.asarray(image, np.float32)[None], buffer.getvalue()
        self._expected = self._embed_with_network(self.network)

    def check_export(self, kind: str, path: str) -> None:
        runners = {"keras": self._run_keras, "saved-model": self._run_saved_model, "onnx": self._run_onnx}
        try:
            with host.suppress_stderr():
                actual = np.ravel(runners.get(kind, self._run_litert)(path))
        except Exception as error:  # Each runtime has its own errors.
            cause = " ".join(str(error).split())[-300:]
            raise InputError(f"Nothing was exported, as the {kind} model does not run: {cause}") from None
        if not (cosine := actual @ self._expected.ravel()) >= MIN_COSINE:
            raise InputError(f"Nothing was exported, as the {kind} model has a cosine of {cosine:.4f} to `embed`.")

    def _embed_with_network(self, network: keras.Model) -> np.ndarray:
        pixels = crop_and_resize(self._content, NO_BOX, self.frame)[None].astype(np.float32)
        return np.asarray(
            compute_normalized_embeddings(lambda views: network(views, training=False), pixels, self.frame)
        )

    def _run_keras(self, path: str) -> np.ndarray:
        # The file was written a moment ago, and may hold the user's own layers.
        classes = {type(layer).__name__: type(layer) for layer in self.network._flatten_layers()}
        return self._embed_with_network(keras.saving.load_model(path, classes, safe_mode=False))

    def _run_saved_model(self, path: str) -> np.ndarray:
        return tf.saved_model.load(path)(tf.constant([self._content]))

    def _run_onnx(self, path: str) -> np.ndarray:
        session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"pixels": self._pixels})[0]

    def _run_litert(self, path: str) -> np.ndarray:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(path)
        input_index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(input_index, self._pixels.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_index, self._pixels)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
