"""One optimizer update as a pure function of the state, for either engine.

The state is flat. It holds `step`, the objectives' memory (such as `t`), `loss_scale` in float16, and `GROUP/NAME`
for the groups `weights`, `momentum`, `velocity`, `statistics` (batch norm), `frozen` and `average` (EMA).
On the devices, small parameters that are treated alike are stored in flat buffers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops, tree

from tpu_training.config import Optimisation, TrainConfig
from tpu_training.data import warp
from tpu_training.data.augment import compute_max_sampling_stride
from tpu_training.engines.base import StateLayout
from tpu_training.engines.flat_buffers import FlatBufferLayout
from tpu_training.engines.replicas import Replicas, Tensor, Tensors
from tpu_training.formats.checkpoints import get_state_group
from tpu_training.models.blocks import get_named_parameters
from tpu_training.models.networks import call_stateless, get_parameter_values
from tpu_training.models.objectives.base import LossContext, Objective
from tpu_training.training import accumulation, optimizer
from tpu_training.training.parameter_groups import ParameterGroup, build_parameter_groups, get_frozen_parameter_names

OPTIMIZER_GROUPS = ("weights", "momentum", "velocity")
UPDATED_GROUPS = (*OPTIMIZER_GROUPS, "statistics", "average")
LOSS_SCALE_KEY = "loss_scale"
INITIAL_LOSS_SCALE, MAX_LOSS_SCALE, LOSS_SCALE_DOUBLING_STEPS = 2.0**10, 2.0**20, 1000
EPSILON = 1e-12


@dataclasses.dataclass(frozen=True)
class TrainState:
    """The typed form of the flat state. Each group maps parameter (or flat buffer) names to tensors."""

    step: Tensor
    weights: Tensors
    momentum: Tensors
    velocity: Tensors
    statistics: Tensors
    average: Tensors
    frozen: Tensors
    objective_state: Tensors
    loss_scale: Tensor
    """None without loss scaling."""

    @classmethod
    def from_flat(cls, flat: Tensors, objective_state_names: Sequence[str]) -> "TrainState":
        return cls(
            step=flat["step"],
            objective_state={name: flat[name] for name in objective_state_names},
            loss_scale=flat.get(LOSS_SCALE_KEY),
            **{group: get_state_group(flat, group) for group in (*UPDATED_GROUPS, "frozen")},
        )

    def to_flat(self) -> Tensors:
        """Omits `frozen`, which no update changes."""
        flat = {f"{group}/{name}": value for group in UPDATED_GROUPS for name, value in getattr(self, group).items()}
        if self.loss_scale is not None:
            flat[LOSS_SCALE_KEY] = self.loss_scale
        return flat | self.objective_state | {"step": self.step}

    def map_optimizer_groups(self, function: Callable[[str, Tensors], Tensors]) -> "TrainState":
        """A copy in which `function(group, tensors)` overrides entries of `weights`, `momentum` and `velocity`."""
        groups = {group: getattr(self, group) | function(group, getattr(self, group)) for group in OPTIMIZER_GROUPS}
        return dataclasses.replace(self, **groups)

    def gather_rows(self, rows: Tensors) -> "TrainState":
        """Restricts each parameter named in `rows`, and its moments, to those row indices."""
        return self.map_optimizer_groups(
            lambda _, tensors: {name: ops.take(tensors[name], indices, axis=0) for name, indices in rows.items()}
        )

    def scatter_rows(self, rows: Tensors, full: "TrainState") -> "TrainState":
        """The inverse of `gather_rows`: all other rows come from `full`."""
        return self.map_optimizer_groups(
            lambda group, tensors: {
                name: ops.scatter_update(getattr(full, group)[name], indices[:, None], tensors[name])
                for name, indices in rows.items()
            }
        )


@dataclasses.dataclass
class TrainStep:
    """A batch holds `inputs`, `labels`, `is_real` (0 for padding), the augmentation parameters and the objectives'
    targets, each shaped (updates, micro-batches, rows, …); `count`, how many of the updates are real; and `stop`,
    which is summed so that all hosts stop together.
    """

    model: keras.Model
    config: Optimisation
    objectives: Sequence[Objective]
    """Their losses are added up."""
    total_steps: int
    uses_loss_scaling: bool = False
    """For float16, in which small gradients would round to 0."""
    uses_rematerialisation: bool = False

    def __post_init__(self) -> None:
        self._parameter_groups = build_parameter_groups(self.model, self.config)
        self._sharded_names = [name for objective in self.objectives for name in objective.sharded]
        self._objective_state_names = [name for objective in self.objectives for name in objective.initial_memory()]
        frozen = get_frozen_parameter_names(self.model)
        updatable = {name: each for name, each in get_named_parameters(self.model).items() if name not in frozen}
        self._flat_buffer_layout = FlatBufferLayout.from_shapes(
            {name: tuple(each.shape) for name, each in updatable.items()},
            {
                name: self._parameter_groups[name] if each.trainable else "statistics"
                for name, each in updatable.items()
            },
        )
        self.layout = StateLayout(
            _get_optimizer_state_keys(self._sharded_names),
            self._flat_buffer_layout.with_prefixes([*OPTIMIZER_GROUPS, "statistics", "average"]),
        )

    def build_initial_state(self, class_means: np.ndarray | None = None) -> dict[str, np.ndarray]:
        values, variables, frozen = (
            get_parameter_values(self.model),
            get_named_parameters(self.model),
            get_frozen_parameter_names(self.model),
        )
        state = {"step": np.zeros((), np.int32)}
        trained = {name: value for name, value in values.items() if variables[name].trainable}
        state |= {
            f"{'frozen' if name in frozen else 'statistics'}/{name}": values[name] for name in values.keys() - trained
        }
        random = np.random.default_rng(self.config.seed)
        for objective in self.objectives:
            trained |= objective.initial_parameters(self.model.output_shape[-1], random, class_means)
            state |= {name: np.array(value, np.float32) for name, value in objective.initial_memory().items()}
        for name, value in trained.items():
            state[f"weights/{name}"] = value
            state[f"momentum/{name}"], state[f"velocity/{name}"] = np.zeros_like(value), np.zeros_like(value)
        if self.config.ema_momentum:
            state |= {f"average/{name}": value for name, value in values.items() if name not in frozen}
        return self.adjust_state_for_loss_scaling(state)

    def adjust_state_for_loss_scaling(self, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A checkpoint may come from a device with another precision."""
        if self.uses_loss_scaling:
            return {LOSS_SCALE_KEY: np.array(INITIAL_LOSS_SCALE, np.float32), **state}
        return {name: value for name, value in state.items() if name != LOSS_SCALE_KEY}

    def __call__(self, state: Tensors, batch: Tensors, replicas: Replicas) -> tuple[Tensors, Tensors]:
        """Several updates. The metrics are the last one's, but for `loss`, which is their sum."""
        per_row = {name: value for name, value in batch.items() if name not in ("count", "stop")}
        frozen = {name: value for name, value in state.items() if name.startswith("frozen/")}
        updatable = {name: value for name, value in state.items() if name not in frozen}

        def run_next_update(i: Tensor, carry: tuple[Tensors, Tensors]) -> tuple[Tensors, Tensors]:
            current = TrainState.from_flat(carry[0] | frozen, self._objective_state_names)
            updated, metrics = self.run_update(current, _index_batch(per_row, i), batch["stop"], replicas)
            return updated.to_flat(), {**metrics, "loss": metrics["loss"] + carry[1]["loss"]}

        metric_names = ("loss", "gradient_norm", "learning_rate", "stop", *self._objective_state_names)
        start = updatable, {name: ops.zeros(()) for name in metric_names}
        if batch["labels"].shape[0] == 1:
            return run_next_update(0, start)
        return replicas.run_loop(batch["count"], run_next_update, start)

    def run_update(
        self, state: TrainState, batch: Tensors, stop: Tensor, replicas: Replicas
    ) -> tuple[TrainState, Tensors]:
        """One optimizer update from a `batch` shaped (micro-batches, rows, …). Returns the new state and metrics."""
        step, micro_batch_count = state.step, batch["labels"].shape[0]
        rows = [each.rows_in_play(state.weights, batch["labels"], step, replicas) for each in self.objectives]
        sampled_rows = {
            name: row_indices
            for objective, row_indices in zip(self.objectives, rows, strict=True)
            if row_indices is not None
            for name in objective.sampled
        }
        active = state.gather_rows(sampled_rows)
        sums = self._accumulate_micro_batches(active, batch, rows, replicas)

        # One all-reduce. A shard has already seen every replica's rows, and stays out of it.
        count = micro_batch_count * replicas.count
        shard_gradients = {
            name: sums["gradients"].pop(name) / count for name in self._sharded_names if replicas.count > 1
        }
        sums["own_square"] = _compute_squared_norm(shard_gradients) * count
        sums["stop"] = ops.cast(stop, "float32")
        sums["statistics"] = tree.map_structure(lambda value: value * micro_batch_count, sums["statistics"])
        means = accumulation.average_across_replicas(sums, micro_batch_count, replicas)

        norm = ops.sqrt(_compute_squared_norm(means["gradients"]) + means["own_square"])
        rate = optimizer.make_learning_rate_schedule(self.config, self.total_steps)(step)
        updated, norm = self._apply_gradients(active, means["gradients"] | shard_gradients, norm, rate, replicas)
        updated = dataclasses.replace(updated.scatter_rows(sampled_rows, state), statistics=means["statistics"])
        average = self._compute_moving_average(updated)

        totals = means["totals"]
        measures = {name: total / ops.maximum(totals["labelled_share"], EPSILON) for name, total in totals.items()}
        measures["loss"] = totals["loss"] / ops.maximum(totals["real_share"], EPSILON)
        objective_state: Tensors = {}
        for objective in self.objectives:
            previous = {name: state.objective_state[name] for name in objective.initial_memory()}
            objective_state |= objective.moved(previous, measures)
        metrics = {"loss": measures["loss"], "gradient_norm": norm, "learning_rate": rate, "stop": means["stop"]}
        updated = dataclasses.replace(updated, step=step + 1, average=average, objective_state=objective_state)
        return updated, metrics | objective_state

    def _accumulate_micro_batches(
        self, state: TrainState, batch: Tensors, rows: list[Tensor | None], replicas: Replicas
    ) -> Tensors:
        """This replica's summed `gradients` and `totals`, and its last `statistics`."""
        step, micro_batch_count, trained = state.step, batch["labels"].shape[0], state.weights
        kernels = (
            replicas.kernels
            if self.uses_rematerialisation
            else dataclasses.replace(replicas.kernels, rematerialise=None)
        )

        def run_micro_batch(i: Tensor, statistics: Tensors) -> tuple[Tensors, Tensors]:
            seed = ops.stack([self.config.seed, (step * micro_batch_count + i) * replicas.count + replicas.index])
            micro_inputs = _index_batch(batch, i)
            micro_inputs["inputs"] = self._augment_inputs(micro_inputs, replicas)
            labelled_inputs = _mask_unlabelled_rows(micro_inputs)

            def compute_loss(flat_weights: Tensors) -> tuple[Tensor, tuple[Tensors, Tensors]]:
                parameters, before = (
                    self._flat_buffer_layout.unflatten_tensors(ops, flat_weights),
                    self._flat_buffer_layout.unflatten_tensors(ops, statistics),
                )
                embeddings, new_statistics = call_stateless(
                    self.model, parameters | before | state.frozen, micro_inputs["inputs"], seed, kernels
                )
                totals = {"loss": 0.0, "real_share": ops.mean(micro_inputs["is_real"])}
                totals["labelled_share"] = ops.mean(labelled_inputs["is_real"])
                for objective, row_indices in zip(self.objectives, rows, strict=True):
                    value, measures = objective.loss(
                        embeddings,
                        labelled_inputs if objective.needs_labels else micro_inputs,
                        LossContext(parameters, state.objective_state, step, replicas, row_indices),
                    )
                    totals |= {**measures, "loss": totals["loss"] + value}
                scaled = totals["loss"] * state.loss_scale if self.uses_loss_scaling else totals["loss"]
                return scaled, (
                    totals,
                    self._flat_buffer_layout.flatten_tensors(ops, {name: new_statistics[name] for name in before}),
                )

            gradients, (totals, new_statistics) = replicas.compute_gradients(compute_loss, trained)
            return {"gradients": gradients, "totals": totals}, new_statistics

        def accumulate_micro_batch(i: Tensor, carry: tuple[Tensors, Tensors]) -> tuple[Tensors, Tensors]:
            latest, statistics = run_micro_batch(i, carry[1])
            return accumulation.add_trees(carry[0], latest), statistics

        if micro_batch_count == 1:
            sums, statistics = run_micro_batch(0, state.statistics)
        else:
            names = ["loss", "real_share", "labelled_share"]
            names += [name for objective in self.objectives for name in objective.measures]
            zeros = {
                "gradients": tree.map_structure(ops.zeros_like, trained),
                "totals": {name: ops.zeros(()) for name in names},
            }
            sums, statistics = replicas.run_loop(micro_batch_count, accumulate_micro_batch, (zeros, state.statistics))
        return {**sums, "statistics": statistics}

    def _augment_inputs(self, batch: Tensors, replicas: Replicas) -> Tensor:
        """A batch without augmentation parameters holds the network's inputs already."""
        if not batch.keys() >= set(warp.BATCH_KEYS):
            return batch["inputs"]
        assert isinstance(self.config, TrainConfig)
        max_stride = None if replicas.kernels.has_fast_gather else compute_max_sampling_stride(self.config.augment)
        augment = _make_augmentation(max_stride)
        return replicas.kernels.fuse(augment)(*(batch[name] for name in warp.BATCH_KEYS))

    def _apply_gradients(
        self, state: TrainState, gradients: Tensors, norm: Tensor, rate: Tensor, replicas: Replicas
    ) -> tuple[TrainState, Tensor]:
        """The state with new weights, moments and loss scale, and the unscaled gradient norm."""
        if not self.uses_loss_scaling:
            return self._apply_optimizer(state, gradients, self._compute_clip_factor(norm), rate, replicas), norm
        # An overflow skips the update and halves the scale, which otherwise grows slowly.
        scale, is_finite = state.loss_scale, ops.isfinite(norm)
        norm = ops.where(is_finite, norm / scale, 0.0)
        updated = self._apply_optimizer(state, gradients, self._compute_clip_factor(norm) / scale, rate, replicas)
        updated = updated.map_optimizer_groups(
            lambda group, tensors: {
                name: ops.where(is_finite, tensors[name], getattr(state, group)[name]) for name in gradients
            }
        )
        grown = ops.minimum(scale * 2 ** (1 / LOSS_SCALE_DOUBLING_STEPS), MAX_LOSS_SCALE)
        return dataclasses.replace(updated, loss_scale=ops.where(is_finite, grown, scale / 2)), norm

    def _compute_clip_factor(self, norm: Tensor) -> Tensor:
        if not self.config.clip_norm:
            return ops.ones(())
        return ops.minimum(1.0, self.config.clip_norm / ops.maximum(norm, EPSILON))

    def _apply_optimizer(
        self, state: TrainState, gradients: Tensors, multiplier: Tensor, rate: Tensor, replicas: Replicas
    ) -> TrainState:
        step_size, decay = rate * optimizer.compute_bias_correction(state.step), rate * self.config.weight_decay
        weights, momentum, velocity = dict(state.weights), dict(state.momentum), dict(state.velocity)
        adamw = replicas.kernels.fuse(optimizer.apply_adamw)
        for name, gradient in gradients.items():
            head_group = ParameterGroup(self.config.head.learning_rate_factor, len(gradient.shape) > 1)
            factor, decays = self._parameter_groups.get(name, head_group)
            parameter_decay = decay * (factor if decays else 0.0)
            weights[name], momentum[name], velocity[name] = adamw(
                weights[name], momentum[name], velocity[name], gradient, multiplier, step_size * factor, parameter_decay
            )
        return dataclasses.replace(state, weights=weights, momentum=momentum, velocity=velocity)

    def _compute_moving_average(self, state: TrainState) -> Tensors:
        count = ops.cast(state.step, "float32")
        # The warm-up of the momentum reduces the bias towards the initial weights.
        momentum = ops.minimum(self.config.ema_momentum, (1 + count) / (10 + count))
        latest = state.weights | state.statistics
        return {name: momentum * value + (1 - momentum) * latest[name] for name, value in state.average.items()}


def _get_optimizer_state_keys(names: Sequence[str]) -> list[str]:
    return [f"{part}/{name}" for name in names for part in OPTIMIZER_GROUPS]


def _mask_unlabelled_rows(batch: Tensors) -> Tensors:
    """Turns the rows with label −1 into padding."""
    is_labelled = ops.cast(batch["labels"] >= 0, "float32")
    return batch | {"labels": ops.maximum(batch["labels"], 0), "is_real": batch["is_real"] * is_labelled}


def _index_batch(batch: Tensors, i: Tensor) -> Tensors:
    return {name: value[i] for name, value in batch.items()}


def _compute_squared_norm(tensors: Tensors) -> Tensor:
    return sum((ops.sum(ops.square(tensor)) for tensor in tensors.values()), ops.zeros(()))


@functools.cache
def _make_augmentation(max_stride: float | None) -> Callable[..., Tensor]:
    """Cached, because an engine compiles each function object once. With `max_stride`, it samples by tiles."""
    sampler = functools.partial(warp.sample_by_tiles, max_stride=max_stride) if max_stride else warp.sample_by_gathering

    def augment_images(*tensors: Tensor) -> Tensor:
        return warp.augment_images(ops, dict(zip(warp.BATCH_KEYS, tensors, strict=True)), sampler)

    return augment_images
