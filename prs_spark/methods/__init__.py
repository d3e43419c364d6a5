"""One module per `--method`."""
