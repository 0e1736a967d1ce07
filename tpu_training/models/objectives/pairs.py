"""A loss over the pairs in a batch, which needs no class centres: supervised contrast (Khosla et al. 2020)."""

from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Tensor, Tensors
from tpu_training.models.margins import MASKED_LOGIT, apply_l2_normalization
from tpu_training.models.objectives.base import LossContext, Objective


class ContrastiveObjective(Objective):
    """Each image must pick the others of its class out of all replicas' images. The temperature is 1 / `head.scale`."""

    def loss(self, embeddings: Tensor, batch: Tensors, moment: LossContext) -> tuple[Tensor, Tensors]:
        directions, labels, row_count = apply_l2_normalization(embeddings), batch["labels"], embeddings.shape[0]
        logits = self.task.config.head.scale * ops.einsum(
            "id,jd->ij", directions, moment.gather_rows_across_replicas(directions)
        )
        own_indices = moment.replicas.index * row_count + ops.arange(row_count, dtype="int32")
        is_other = own_indices[:, None] != ops.arange(logits.shape[1], dtype="int32")
        counts = ops.logical_and(is_other, moment.gather_rows_across_replicas(batch["is_real"]) > 0)
        log_shares = ops.log_softmax(ops.where(counts, logits, MASKED_LOGIT))
        is_partner = ops.cast(
            ops.logical_and(counts, labels[:, None] == moment.gather_rows_across_replicas(labels)), "float32"
        )
        losses = -ops.sum(is_partner * log_shares, axis=1) / ops.maximum(ops.sum(is_partner, axis=1), 1)
        return ops.mean(losses * batch["is_real"]), {}
