"""Tables, directories, boxes, TFDS and other tools' TFRecords, read as lists of images."""
