# A nightly pipeline on serverless compute. It has never run in a real workspace.
#   databricks bundle deploy --var pipeline=/Volumes/main/prs/files/nightly_catalog.toml
bundle:
  name: prs-spark

variables:
  pipeline:
    description: The pipeline file, in a volume.

artifacts:
  prs_spark:
    type: whl
    path: .
    dynamic_version: true # serverless compute caches a wheel by its version
    build: python3 jobs/databricks_wheel.py
    files:
      - source: ./dist/databricks/*.whl

resources:
  jobs:
    nightly:
      name: prs-spark nightly
      max_concurrent_runs: 1
      schedule:
        quartz_cron_expression: "0 0 2 * * ?"
        timezone_id: UTC
      environments:
        - environment_key: prs_spark
          spec:
            environment_version: "4"
            dependencies:
              - ./dist/databricks/*.whl
      tasks:
        - task_key: run
          environment_key: prs_spark
          # No retry: it would pass, and so hide a problem that is reported only once.
          disable_auto_optimization: true
          python_wheel_task:
            package_name: prs_spark
            entry_point: prs-spark
            parameters: ["run", "${var.pipeline}"]
