"""Reading the box files of detectors and annotation tools."""
