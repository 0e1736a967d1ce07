# Happywhale 2022, 21st place (achilleess/happywhale-2022).
#
#   tpu-training pipeline happywhale --out gs://BUCKET/whales data=gs://BUCKET/happywhale
#
# Published MAP@5: 0.816 for the best CNN, 0.865 fused, 0.868 balanced. Those figures have not been
# reproduced with this file. The eight models use the write-up's backbones and crops; their pairing,
# sizes and epochs are our own choices. The competition has no boxes: put shared ones beside train.csv.
task: identification
sets:
  train:
    source: train.csv
    images: train_images
    boxes: {backfin: backfin_train.csv, fullbody: fullbody_train.csv}
  query:
    source: sample_submission.csv
    images: test_images
    boxes: {backfin: backfin_test.csv, fullbody: fullbody_test.csv}
max_side: 1024
train:
  epochs: 20
  image_size: 768
  batch_size: 32  # Published: 30, which does not divide among 8 replicas.
  accum_steps: 4
  learning_rate: 0.0005
  refit_projection: false
  dropout: 0.2
  head: {kind: arcface, scale: 30, margin: 0.3}
  validation: {share: 0.1, unseen_share: 0.15}
models:  # Inference uses the crop source with the largest share.
  b6-backfin: {backbone: efficientnet-b6, crops: {backfin: 1}}
  b6-mix: {backbone: efficientnet-b6, crops: {backfin: 0.7, fullbody: 0.3}}
  b6-fullbody: {backbone: efficientnet-b6, crops: {fullbody: 1}}
  b7-mix: {backbone: efficientnet-b7, crops: {backfin: 0.7, fullbody: 0.3}}
  b7-fullbody: {backbone: efficientnet-b7, crops: {fullbody: 1}}
  b7-whole: {backbone: efficientnet-b7}
  nfnet-mix: {backbone: eca-nfnet-l2, crops: {backfin: 0.7, fullbody: 0.3}}
  nfnet-fullbody: {backbone: eca-nfnet-l2, crops: {fullbody: 1}}
fuse: {}
identify: {balance: auto}
