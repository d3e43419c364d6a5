"""Export of datasets to the file formats that other tools read."""
