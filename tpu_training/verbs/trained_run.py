"""`Run`: what `train` and `fuse` return."""

from typing import TYPE_CHECKING

from tpu_training.formats.run import StoredRun
from tpu_training.models.behaviour import require_unchanged_backbone

if TYPE_CHECKING:
    import keras

    from tpu_training.reports.pages import Html


class Run(StoredRun):
    """A run's directory, with its trained network and its curves."""

    def model(self) -> "keras.Model":
        """Returns the trained Keras model. Its vectors are not normalised."""
        from tpu_training.models import networks

        require_unchanged_backbone(self.path, self.config, self.manifest.signatures)
        model = networks.build_network(self.config, self.input_width)
        networks.set_parameter_values(model, self.load_weights()[0])
        return model

    def show(self) -> "Html":
        """In a notebook: the curves."""
        from tpu_training.reports.charts import plot_training_curves

        return plot_training_curves({"run": self.comparable_history})

    def _repr_html_(self) -> str:
        from tpu_training.reports.pages import render_macro

        return str(render_macro("with_text", text=repr(self), body=self.show()))
