"""Arguments, commands and tables. Uses only the standard library, since other interpreters import it too."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

COMMONWATT_COMMAND = [sys.executable, "-m", "commonwatt"]
QUICK_TRAINING = {"rounds": 1, "local_steps": 1, "personalise": False}
"""The cheapest training that yields a usable run."""


def create_parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def build_environment(source_directory):
    return os.environ | ({"PYTHONPATH": str(Path(source_directory).resolve())} if source_directory else {})


def measure_command_s(arguments, source_directory=None):
    """Run `commonwatt`, from `source_directory` if that is given, and return its duration in seconds."""
    start_s, environment = time.perf_counter(), build_environment(source_directory)
    result = subprocess.run([*COMMONWATT_COMMAND, *arguments], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"commonwatt {arguments[0]} exited with status {result.returncode}:\n{result.stderr}")
    return time.perf_counter() - start_s


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles, label_count=1):
    """Start a Markdown table. The columns after the first `label_count` are right-aligned."""
    print()
    print_row(*titles)
    print("|" + "---|" * label_count + "--:|" * (len(titles) - label_count))
