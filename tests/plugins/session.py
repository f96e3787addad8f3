"""Runs one framework command inside a new network namespace, and talks to it if it is a server.

Reads a JSON job from stdin and prints the replies. The command's own output goes to stderr, as
does the page that the job names as its `report`. Each of its `rounds` has the settings that the
workers take on, and the bodies to send together.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

PORT = 8000
PATIENCE_S = 900


def main():
    job = json.load(sys.stdin)
    raise_loopback()
    process = subprocess.Popen(job["command"], stdout=sys.stderr, start_new_session=True)
    try:
        if "rounds" in job:
            wait_until_healthy(process)
            print(json.dumps([send_together(job["route"], *each) for each in job["rounds"]]))
            if "report" in job:
                print(fetch(job["report"]).decode(), file=sys.stderr)
            process.terminate()
        status = process.wait(PATIENCE_S)
        return 0 if "rounds" in job else status  # SGLang ends by killing itself
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def raise_loopback():
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def wait_until_healthy(process):
    for _ in range(4 * PATIENCE_S):
        if process.poll() is not None:
            break
        with contextlib.suppress(OSError):
            return fetch("/health")
        time.sleep(0.25)
    sys.exit("the server did not start")


def send_together(route, settings, bodies):
    Path(os.environ["ROUND_SETTINGS"]).write_text(json.dumps(settings))
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: json.loads(fetch(route, body)), bodies))


def fetch(route, body=None):
    data = body and json.dumps(body).encode()
    request = Request(f"http://127.0.0.1:{PORT}{route}", data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_S) as reply:
        return reply.read()


if __name__ == "__main__":
    sys.exit(main())
