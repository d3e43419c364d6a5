"""User tables and lists. The layout of text is detected; Parquet files and DataFrames keep their types."""
