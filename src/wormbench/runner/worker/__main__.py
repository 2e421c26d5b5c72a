"""Start a worker: `python -m wormbench.runner.worker`.

It serves the harness's requests on standard input and output, and exits when its input closes.
"""

from wormbench.runner.worker.supervisor import start_supervisor


def main() -> None:
    start_supervisor()  # first, because forking is unsafe once numerical libraries are loaded
    from wormbench.runner.worker.server import serve_requests

    serve_requests()


if __name__ == "__main__":
    main()
