# A season's photos against a catalogue, with no training.
#
#   tpu-training pipeline season --out results sets.reference.source=CATALOGUE sets.query.source=SEASON
#
# It writes results/answers.csv and results/review.html.
task: identification
sets:
  reference: {source: catalogue}  # A subfolder an individual.
  query: {source: season, label_level: 0}
max_side: 1024
models:
  model: {backbone: dinov2-s}
embed: {local: true}
identify: {review: true}
