from prs_spark.cli import main

main()
