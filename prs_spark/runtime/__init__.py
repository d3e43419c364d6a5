"""Task execution: the local and Spark executors, the Spark session and its jars, and progress reporting."""
