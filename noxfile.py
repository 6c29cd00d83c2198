"""Every task of the project. Run with `./noxw` or, in the Nix shell, `nox`; arguments follow `--`."""

import signal
import subprocess
import sys

import nox

# noxw or Nix has made the environment from the lock, so no task installs anything.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["bench"]


def stepbench(session: nox.Session, command: str) -> None:
    """Not `session.run`, which turns every failure into exit code 1, the code for a regression, and on
    Ctrl-C kills the command before it has saved its results."""
    arguments = [sys.executable, "-P", "-m", "stepbench", command, *session.posargs]
    with subprocess.Popen(arguments, cwd=session.invoked_from) as process:
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal tells the command itself
        on_terminate = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        code = process.wait()
    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGTERM, on_terminate)
    if code:
        sys.exit(code if code > 0 else 128 - code)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the benchmarks (stepbench run)."""
    stepbench(session, "run")


@nox.session
def gate(session: nox.Session) -> None:
    """Judge one commit against another (stepbench gate)."""
    stepbench(session, "gate")


@nox.session
def history(session: nox.Session) -> None:
    """Measure a range of commits (stepbench history)."""
    stepbench(session, "history")


@nox.session
def site(session: nox.Session) -> None:
    """Build the history's web site (stepbench site)."""
    stepbench(session, "site")


def pytest(session: nox.Session, *arguments: str) -> None:
    """On two workers of one thread each."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    command = [sys.executable, "-m", "pytest", "-n2", "--dist=worksteal", *arguments, *session.posargs]
    session.run(*command, env=threads)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests."""
    pytest(session)


@nox.session
def quick(session: nox.Session) -> None:
    """Run the tests that finish within two minutes on two cores."""
    # The timeout fails a slow test that nobody has marked, so the task stays quick.
    pytest(session, "-m", "not slow and not gpu", "--timeout=30")


@nox.session(name="format")
def format_code(session: nox.Session) -> None:
    """Format the code and mend what ruff can; file names follow `--`."""
    session.run(sys.executable, "-m", "ruff", "format", "--force-exclude", *session.posargs)
    session.run(sys.executable, "-m", "ruff", "check", "--fix", "--force-exclude", *session.posargs)


@nox.session
def hooks(session: nox.Session) -> None:
    """Have git run `format` on the files of each commit."""
    session.run(sys.executable, "-m", "pre_commit", "install")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    session.run(sys.executable, "-m", "ruff", "check", *session.posargs)
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", "--no-logo", external=True)


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the type annotations."""
    session.run(sys.executable, "-m", "mypy", *session.posargs)
    # A script brings its own Python, which may be older than the project's.
    oldest = ["--python-version=3.10", "--config-file=", "--no-site-packages", "--ignore-missing-imports"]
    session.run(sys.executable, "-m", "mypy", *oldest, "stepbench/worker")


@nox.session
def lock(session: nox.Session) -> None:
    """Bring requirements.lock in line with pyproject.toml; `-- --upgrade [NAME...]` moves versions on."""
    session.run(sys.executable, "tools/lock.py", *session.posargs)
