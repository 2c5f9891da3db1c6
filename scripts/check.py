"""Install commonwatt into .venv, then lint, type-check and test it.

Further arguments go to pytest. With `--install-only`, nothing is checked.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
INSTALLER_DIRECTORY = VENV_DIRECTORY / "installer"
"""Holds uv outside the environment, in which Flower pins its own version."""


def start_program(program: str | Path, *arguments: str) -> subprocess.Popen[bytes]:
    print("$", program, *arguments, flush=True)
    environment = os.environ | {
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(VENV_DIRECTORY),
        "PYTHONDONTWRITEBYTECODE": "",  # Each module is compiled on its first import, for all of the tests' processes.
    }
    return subprocess.Popen([BIN_DIRECTORY / program, *arguments], cwd=ROOT, env=environment)


def run_program(program: str | Path, *arguments: str) -> None:
    if exit_code := start_program(program, *arguments).wait():
        sys.exit(exit_code)


def install_project() -> None:
    if not BIN_DIRECTORY.exists():
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    if not INSTALLER_DIRECTORY.exists():
        pip_options = "--quiet", "--disable-pip-version-check", "--target", str(INSTALLER_DIRECTORY)
        run_program("python", "-m", "pip", "install", *pip_options, "uv")
    run_program(INSTALLER_DIRECTORY / "bin" / "uv", "pip", "install", "--quiet", "--editable", ".[all,dev]")


def run_checks(pytest_arguments: list[str]) -> int:
    run_program("ruff", "check")
    run_program("ruff", "format", "--check")
    run_program("lint-imports")
    with start_program("mypy") as type_checker:  # It uses one core, so it runs beside the tests.
        run_program(
            "pytest",
            "--numprocesses=auto",
            "--maxprocesses=4",
            "--dist=loadscope",
            "--no-loadscope-reorder",
            *pytest_arguments,
        )
    return type_checker.returncode


if __name__ == "__main__":
    install_project()
    if sys.argv[1:] != ["--install-only"]:
        sys.exit(run_checks(sys.argv[1:]))
