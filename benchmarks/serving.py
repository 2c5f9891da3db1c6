"""Request latency of `commonwatt serve` on loopback, and whether it stores every reading from concurrent clients."""

import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import httpx
import numpy as np
import polars as pl
from script_utils import (
    COMMONWATT_COMMAND,
    build_environment,
    create_parser,
    measure_command_s,
    print_header,
    print_row,
)

from commonwatt.synthetic import generate_feeders

CLIENT_COUNT = 8


def measure_request_ms(client, method, path, **options):
    start_s = time.perf_counter()
    client.request(method, path, **options).raise_for_status()
    return 1000 * (time.perf_counter() - start_s)


def wait_until_idle(client):
    while "commonwatt_sites_behind 0.0" not in client.get("/metrics").text:
        time.sleep(0.2)


def measure_single_client(client, rows, repeats):
    """Return latencies in milliseconds by request type. `rows` are new readings of one site."""
    path = f"/sites/{rows[0]['site']}/forecast"
    first_origin = pl.Series([client.get(path).json()[0]["origin"]]).str.to_datetime(time_zone="UTC")[0]
    origins = first_origin + np.arange(repeats) * timedelta(minutes=30)
    latencies_ms = {
        "Warm forecast, repeated": [measure_request_ms(client, "GET", path) for _ in range(10 * repeats)],
        "Warm forecast, a new origin each time": [
            measure_request_ms(client, "GET", path, params={"origin": origin.isoformat()}) for origin in origins
        ],
    }
    post_ms, forecast_ms = [], []
    for row in rows[:repeats]:
        post_ms.append(measure_request_ms(client, "POST", "/readings", json=row))
        forecast_ms.append(measure_request_ms(client, "GET", path))
    return latencies_ms | {"Post one reading": post_ms, "First forecast after a new reading": forecast_ms}


def measure_concurrent_clients(client, rows):
    """Return a summary line. Each client posts its part of `rows` singly, and gets a forecast after every tenth."""

    def post_rows(client_rows):
        statuses = []
        with httpx.Client(base_url=client.base_url, timeout=120, trust_env=False) as connection:
            for index, row in enumerate(client_rows):
                statuses.append(connection.post("/readings", json=row).status_code)
                if index % 10 == 9:
                    statuses.append(connection.get(f"/sites/{row['site']}/forecast").status_code)
        return statuses

    partitions = [rows[offset::CLIENT_COUNT] for offset in range(CLIENT_COUNT)]
    start_s = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        statuses = np.concatenate(list(pool.map(post_rows, partitions)))
    elapsed_s = time.perf_counter() - start_s
    responses = [client.get(f"/sites/{site}/readings").json() for site in {row["site"] for row in rows}]
    stored = {(row["site"], row["timestamp"], row["power_kw"]) for response in responses for row in response}
    lost_count = sum((row["site"], row["timestamp"], row["power_kw"]) not in stored for row in rows)
    error_count = (statuses != 200).sum()
    return (
        f"{len(statuses)} requests in {elapsed_s:.1f} s, {error_count} errors, "
        f"{lost_count} of {len(rows)} readings lost"
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="21 days of history, few requests and one training step")
    parser.add_argument("--version", type=Path, metavar="SRC_DIRECTORY", help="measure the package in there instead")
    parser.add_argument("--posts", type=int, default=800, help="the number of concurrent posts")
    arguments = parser.parse_args()
    days, repeats, post_count = (21, 2, 80) if arguments.quick else (270, 30, arguments.posts)
    train_options = ["--local-steps", "1", "--no-personalise"] if arguments.quick else []
    readings, _ = generate_feeders(120, days=days)
    timestamp = pl.col("timestamp")
    history_end = readings["timestamp"].max() - timedelta(days=5)
    history, new_readings = readings.filter(timestamp < history_end), readings.filter(timestamp >= history_end)
    iso_timestamp = timestamp.dt.convert_time_zone("UTC").dt.to_string("%+")
    rows = new_readings.sort("timestamp", "site").with_columns(iso_timestamp).to_dicts()
    first_site_rows = [row for row in rows if row["site"] == rows[0]["site"]]
    with tempfile.TemporaryDirectory() as directory:
        run_path, history_path = Path(directory, "run"), Path(directory, "history.parquet")
        history.write_parquet(history_path)
        history.filter(timestamp < history_end - timedelta(days=7)).write_parquet(Path(directory, "training.parquet"))
        training = "train", Path(directory, "training.parquet"), "--horizon", "24h", "--rounds", "1", "--out", run_path
        measure_command_s([*training, *train_options], arguments.version)
        command = [*COMMONWATT_COMMAND, "serve", run_path, history_path, "--port", "0"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=build_environment(arguments.version)
        ) as process:
            try:
                url = re.search(r"http://\S+", process.stdout.readline())[0]
                with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                    wait_until_idle(client)
                    latencies_ms = measure_single_client(client, first_site_rows, repeats)
                    concurrency_summary = measure_concurrent_clients(client, rows[:post_count])
            finally:
                process.terminate()
    print(f"Six feeders, {days} days of half hours, a 24-hour horizon.")
    print_header("Request", "Median, ms", "95th percentile, ms")
    for request, samples_ms in latencies_ms.items():
        print_row(request, f"{np.median(samples_ms):.1f}", f"{np.quantile(samples_ms, 0.95):.1f}")
    print(f"\n{CLIENT_COUNT} concurrent clients: {concurrency_summary}.")


if __name__ == "__main__":
    main()
