"""The versioned catalogue: its transactions, its images and its operations. `stored.gallery` holds its format."""
