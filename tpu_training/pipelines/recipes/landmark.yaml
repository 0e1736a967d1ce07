# Google Landmark Retrieval 2021, 13th place: "Soft Landmark ID Assignment", by Prateek Agnihotri.
#
#   tpu-training pipeline landmark --out gs://BUCKET/landmark data=gs://BUCKET/gldv2
#
# Published private mAP@100: 0.319 to 0.373 for single models, 0.389 joined, 0.464 with soft labels.
# Those figures have not been reproduced with this file. Epochs, batch and rate are our own choices.
task: retrieval
sets:
  train: {source: train.csv, images: train}  # train_clean.csv works too.
  index: {source: index}
  query: {source: test}
max_side: 768
train:
  epochs: 10
  batch_size: 128
  accum_steps: 4
  learning_rate: 0.0005
  refit_projection: false
  head: {kind: curricularface, scale: 64, margin: 0.5}
models:
  b4: {backbone: efficientnet-b4, image_size: 512}
  b6: {backbone: efficientnet-b6, image_size: 384}
  v2-s: {backbone: efficientnetv2-s, image_size: 512}
  v2-m: {backbone: efficientnetv2-m, image_size: 384}
  v2-xl: {backbone: efficientnetv2-xl, image_size: 256}
embed: {scale: 1.41421356}
search: {k: 100, rerank: soft-label}
