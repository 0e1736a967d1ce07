task: identification
sets: {train: {source: train.csv}, query: {source: train.csv}}
train: {backbone: efficientnetv2-tiny, weights: none, image_size: 32, embedding_size: 8, epochs: 1, batch_size: 4}
fuse: {epochs: 1, batch_size: 4, embedding_size: 8}
identify: {threshold: 0.5}
