"""Storage of datasets as Delta tables: locations, backends, verified reads and atomic commits."""
