"""The warm `score` step on Spark, with all datasets on a local S3 server, and on the local disk.

A proxy adds --latency seconds to each request, and counts the requests. The server (SeaweedFS's --weed) and
the proxy share the machine's cores with Spark. --cohort names an imported cohort of --variants variants, if
there is one. --trace names a file that gets a line for each request.
"""

import multiprocessing
import os
import re
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fcntl import F_SETPIPE_SZ, fcntl
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
from cohorts import write_bed, write_weights
from common import (
    get_machine_cpu_seconds,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_call,
    warm_page_cache,
)
from pyarrow import fs

import prs_spark

sys.path += [str(Path(__file__).parents[1] / directory) for directory in ("tests", "tests/cluster")]
from servers import DUMMY_AWS_ENVIRONMENT, HOST, start_s3_server

BUCKET = "benchmark"
BUFFER_BYTES = 1 << 20
REQUEST_LINE = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1\.1\r\n")


def forward_responses(server: socket.socket, client: socket.socket) -> None:
    """Copy from `server` to `client` inside the kernel, which takes little CPU from the benchmark."""
    read_end, write_end = os.pipe()
    fcntl(write_end, F_SETPIPE_SZ, BUFFER_BYTES)
    with suppress(OSError):
        while byte_count := os.splice(server.fileno(), write_end, BUFFER_BYTES):
            while byte_count:
                byte_count -= os.splice(read_end, client.fileno(), byte_count)
        client.shutdown(socket.SHUT_WR)
    os.close(read_end)
    os.close(write_end)


def forward_requests(
    client: socket.socket, server_port: int, latency: float, request_count: Any, trace_path: str
) -> None:
    """Forward the requests of `client` to the server, counting each and delaying it by `latency` seconds.

    Clients do not pipeline, so each request starts a new chunk of the stream.
    """
    with client, socket.create_connection((HOST, server_port)) as server:
        for connection in (client, server):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        responder = threading.Thread(target=forward_responses, args=[server, client], daemon=True)
        responder.start()
        with suppress(OSError):
            while chunk := client.recv(BUFFER_BYTES):
                if request_line := REQUEST_LINE.match(chunk):
                    with request_count.get_lock():
                        request_count.value += 1
                    if trace_path:
                        with open(trace_path, "a") as trace:
                            trace.write(f"{time.time():.3f} {request_line[0].decode().strip()}\n")
                    time.sleep(latency)
                server.sendall(chunk)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        responder.join()


def accept_connections(listener: socket.socket, *proxy_arguments: Any) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=forward_requests, args=[client, *proxy_arguments], daemon=True).start()


@contextmanager
def start_proxy(server_url: str, latency: float, trace_path: str) -> Iterator[tuple[str, Any]]:
    """Yield the URL of a proxy for `server_url`, and its shared request counter."""
    context = multiprocessing.get_context("fork")
    request_count = context.Value("q", 0)
    with socket.create_server((HOST, 0), backlog=256) as listener:
        proxy_arguments = [listener, urlparse(server_url).port, latency, request_count, trace_path]
        process = context.Process(target=accept_connections, args=proxy_arguments, daemon=True)
        process.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}", request_count
        finally:
            process.kill()


def upload_dataset(filesystem: fs.S3FileSystem, directory: Path, name: str) -> str:
    for file in directory.rglob("*"):
        if file.is_file():
            destination = f"{BUCKET}/{name}/{file.relative_to(directory)}"
            fs.copy_files(str(file), destination, destination_filesystem=filesystem)
    return f"s3://{BUCKET}/{name}"


def read_first_scores(path: str) -> np.ndarray:
    scores = prs_spark.info(prs_spark.LocalExecutor(), path)
    return scores.read("scores", ["sample", "score"], {"model_index": [0]}).sort("sample")["score"].to_numpy()


def main() -> None:
    options = parse_arguments(
        __doc__,
        samples=131_072,
        variants=131_072,
        models=[1, 16, 128],
        runs=2,
        latency=0.02,
        cohort="",
        weed=shutil.which("weed") or "weed",
        trace="",
    )
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory(dir=options.data) as temporary_directory,
        start_s3_server(Path(temporary_directory).resolve(), options.weed) as server_url,
        start_proxy(server_url, options.latency, options.trace) as (proxy_url, request_count),
    ):
        os.environ.update(DUMMY_AWS_ENVIRONMENT, AWS_ENDPOINT_URL=proxy_url)
        local_executor = prs_spark.LocalExecutor()
        directory = Path(temporary_directory).resolve() / "local"
        directory.mkdir()
        cohort = Path(options.cohort or directory / "cohort").resolve()
        if not options.cohort:
            bed = options.data / f"{options.samples}x{options.variants}.bed"
            prs_spark.import_genotypes(
                local_executor, write_bed(bed, options.samples, options.variants), out=cohort
            )
        filesystem = fs.S3FileSystem(
            endpoint_override=server_url, region="us-east-1", allow_bucket_creation=True
        )
        filesystem.create_dir(BUCKET)
        remote_cohort = upload_dataset(filesystem, cohort, "cohort")
        print_measurements("cohort", gb=get_size_bytes(cohort) / 1e9)
        spark = prs_spark.get_session()

        for model_count in options.models:
            weights = directory / f"weights{model_count}"
            weights_file = write_weights(directory / "models.txt", options.variants, model_count)
            prs_spark.import_weights(local_executor, weights_file, out=weights)
            inputs = {
                "disk": (str(cohort), str(weights), str(directory)),
                "s3": (remote_cohort, upload_dataset(filesystem, weights, weights.name), f"s3://{BUCKET}"),
            }
            warm_page_cache(cohort)
            results, first_scores = {}, {}
            for storage, (cohort_path, weights_path, parent) in inputs.items():
                measurements = []
                # The first model count also warms up the JVM and the Python workers.
                for run in range(-(model_count == options.models[0]), options.runs):
                    output_path = f"{parent}/scores{model_count}_{run}"
                    requests_before, cpu_before = request_count.value, get_machine_cpu_seconds()
                    elapsed = time_call(
                        partial(prs_spark.score, spark, cohort_path, weights=weights_path, out=output_path)
                    )
                    measurements.append(
                        (
                            elapsed,
                            get_machine_cpu_seconds() - cpu_before,
                            request_count.value - requests_before,
                        )
                    )
                results[storage], results[f"{storage}_cpu"], results["requests"] = min(
                    measurements[-options.runs :]
                )
                first_scores[storage] = read_first_scores(output_path)
            difference = abs(first_scores["s3"] - first_scores["disk"]).max() / first_scores["disk"].std()
            print_measurements(
                f"{model_count} models",
                **results,
                ratio=results["s3"] / results["disk"],
                disagreement=difference,
            )


if __name__ == "__main__":
    main()
