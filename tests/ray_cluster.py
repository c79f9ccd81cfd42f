"""A real Ray cluster of two nodes, each in a network namespace with no route out. The second's clock is shifted."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import psutil

import tokenpace

HEAD, NODE = "10.213.0.1", "10.213.0.2"
ADDRESS = f"{HEAD}:6379"
SHIFT_SECONDS = 100_000
PLUGIN = Path(__file__).with_name("plugin")
_LONGEST_LIFE = 900
_CLONE_NEWNET = 0x40000000


def is_possible():
    has_tools = find_spec("ray") and shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0
    return has_tools and not subprocess.run(["unshare", "--net", "--time", "true"], capture_output=True).returncode


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class TwoNodes:
    def __init__(self, folder, as_devices):
        self.folder = folder
        self._as_devices = as_devices
        self.namespaces = {host: f"tokenpace-{uuid4().hex[:8]}" for host in (HEAD, NODE)}
        self.source = folder / "source/tokenpace"  # the second node's own copy
        shutil.copytree(Path(tokenpace.__file__).parent, self.source)
        shutil.copytree(PLUGIN, self.source.parent, dirs_exist_ok=True)
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        # Every process of a cluster must have its token.
        (folder / ".ray").mkdir()
        (folder / ".ray/auth_token").write_text(secrets.token_hex())

    def command(self, host, *words, **variables):
        """A command that runs on one of the two hosts. Every process that uses Ray must be started so."""
        paths = f"{Path(tokenpace.__file__).parents[1]}:{PLUGIN}"
        variables = {"PATH": os.environ["PATH"], "PYTHONPATH": paths} | variables
        variables |= {"HOME": self.folder, "RAY_TMPDIR": self.folder, "RAY_USAGE_STATS_ENABLED": 0}
        pairs = (f"{name}={value}" for name, value in variables.items())
        return ["ip", "netns", "exec", self.namespaces[host], "env", "-i", *pairs, *map(str, words)]

    def call(self, host, function):
        """Call a function in a thread on one of the hosts. The sockets and threads that it makes stay there."""

        def enter_and_call():
            with Path("/run/netns", self.namespaces[host]).open() as namespace:
                assert not ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET)
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()

    def processes(self, host):
        """All that runs on a host, other than this process. The namespace is ours, so we started every one."""
        found = []
        for pid in set(map(int, ip("netns", "pids", self.namespaces[host]).split())) - {os.getpid()}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                process.words = " ".join(process.cmdline())
                found.append(process)
        return found

    def ours(self, *hosts):
        """The workers and actors on these hosts, or on both."""
        everything = [one for host in hosts or (HEAD, NODE) for one in self.processes(host)]
        return [one for one in everything if "boot.py" in one.words or one.words.startswith("ray::NodeAgent")]

    def kill(self, host):
        while processes := self.processes(host):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            time.sleep(0.05)

    def _start(self, stack):
        for host, name in self.namespaces.items():
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            stack.callback(self.kill, host)
        first, second = self.namespaces.values()
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for host, name in self.namespaces.items():
            ip("-n", name, "address", "add", f"{host}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        # Ray's usual wait before it calls a node dead is half a minute.
        haste = {"RAY_health_check_period_ms": 1000, "RAY_health_check_failure_threshold": 3}
        self._start_node(HEAD, [], ["--head", "--port=6379", "--include-dashboard=false"], haste)
        shifted = ["unshare", "--time", "--fork", f"--monotonic={SHIFT_SECONDS}", f"--boottime={SHIFT_SECONDS}"]
        self._start_node(NODE, shifted, [f"--address={ADDRESS}"], {"PYTHONPATH": self.source.parent})

    def _start_node(self, host, wrapper, flags, variables):
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-ip-address={host}", *flags]
        ray += ["--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"]
        if self._as_devices:
            wrapper = [*wrapper, "taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[host == NODE]]
            ray += ["--num-gpus=2"] * (host == HEAD)
        command = self.command(host, *wrapper, "timeout", _LONGEST_LIFE, *ray, PYTHONUNBUFFERED=1, **variables)
        with (log := self.folder / f"{host}.log").open("w") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)


@contextmanager
def two_nodes(as_devices=False):
    """With `as_devices`, each node has a core of its own, and Ray is told that the head has two GPUs."""
    # Ray's sockets are in this folder, and their paths must be short.
    with TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        cluster = TwoNodes(Path(folder), as_devices)
        cluster._start(stack)
        yield cluster
