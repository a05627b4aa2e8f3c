"""Several machines on one: a real Ray cluster whose nodes each have namespaces of their own.

They hang on one switch inside an `Island`, so nothing can reach outside. The bench's own folders
are the head's. Any other machine sees its own at the same paths, unless it shares them.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.bench import until
from tests.support.gpus import StandInGpus
from tests.support.rays import Island

_STORE = 100_000_000
#: `ray start --address` wants the setting off that keeps Ray from looking for a route to the
#: outside. The class behind that command needs no route, once it is given the node's address.
_JOIN = f"""\
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
head, own, cpus = sys.argv[1:]
given = RayParams(
    gcs_address=head, node_ip_address=own, num_cpus=int(cpus), object_store_memory={_STORE}
)
Node(given, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""
#: Ray's own patience with a silent node, as the number of checks that may fail.
_PATIENT_RAY = json.dumps({"health_check_failure_threshold": 100})


class Lab:
    """`bench` runs its commands on the head. Trials find `gates` at the same place everywhere."""

    def __init__(self, bench, libraries):
        self.bench, self.libraries = bench, libraries
        self.folder = bench.work.parent
        self.gates = self.folder / "gates"
        self.gates.mkdir()
        bench.home.mkdir(0o700)
        self.island = Island()
        self.machines = []
        self.wire("link add switch type bridge", "link set switch up")

    def wire(self, *commands, prefix=None):
        command = [*(prefix or self.island.prefix), "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)

    def add(self, *cards, cpus=4, shares=()):
        """Cards by their GiB. `shares` may hold "home" and "work". The first added is the head."""
        machine = Machine(self, len(self.machines), cards, cpus, shares)
        self.machines.append(machine)
        if not machine.number:
            self.bench.prefix = machine.prefix
            self.bench.env |= self.island.env | machine.gpus.env | {"GATES": str(self.gates)}
        machine.start_ray()
        return machine

    @property
    def address(self):
        return f"{self.machines[0].address}:6379"

    def start(self, *options):
        return self.bench.run("hpd", "start", f"--ray={self.address}", *options).stdout

    def close(self):
        for machine in self.machines:
            machine.power_off()
            machine.keeper.communicate()
        self.island.close()


class Machine:
    def __init__(self, lab, number, cards, cpus, shares):
        self._lab, self.number, self._cpus = lab, number, cpus
        self.address = f"10.77.0.{number + 1}"
        own = lab.folder / f"machine-{number}" if number else lab.folder
        self.gpus = StandInGpus(own / "gpus", lab.libraries, cards)
        self.home = lab.bench.home if "home" in shares else own / "home"
        self.work = lab.bench.work if "work" in shares else own / "work"
        command = [*lab.island.prefix, "unshare", "--net", "--mount", "sh", "-c", "echo; cat"]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline() == b"\n"
        self._namespace = os.readlink(f"/proc/{self.keeper.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        enter = ["nsenter", f"--target={self.keeper.pid}", "--user", "--preserve-credentials"]
        self.prefix = [*enter, "--net"]  # the head has no mounts of its own
        if number:
            self.prefix.append("--mount")
            self._mount(self.gpus.folder, lab.folder / "gpus")
            self._mount(self.home, lab.bench.home)
            self._mount(self.work, lab.bench.work)
            (own / "ray").mkdir()
            (own / "ray/ray_bootstrap_config.yaml").write_text("{}")
            self._mount(own / "ray", lab.island.home)
        lab.wire(
            f"link add port{number} type veth peer name wire netns {self.keeper.pid}",
            f"link set port{number} master switch up",
        )
        inside = "link set lo up", f"address add {self.address}/24 dev wire", "link set wire up"
        lab.wire(*inside, prefix=self.prefix)

    def _mount(self, folder, place):
        folder.mkdir(0o700, exist_ok=True)
        subprocess.run([*self.prefix, "mount", "--bind", folder, place], check=True)

    def start_ray(self):
        if self.number:
            arguments = ["-c", _JOIN, self._lab.address, self.address, str(self._cpus)]
        else:
            arguments = ["-m", "ray.scripts.scripts", "start", "--head", "--disable-usage-stats"]
            arguments += ["--include-dashboard=false", f"--system-config={_PATIENT_RAY}"]
            arguments += [f"--node-ip-address={self.address}", f"--num-cpus={self._cpus}"]
            arguments += [f"--object-store-memory={_STORE}"]
        log = self._lab.folder / f"ray-{self.number}.log"
        env = self._lab.bench.env | {"RAY_enable_worker_prestart": "0"}
        with open(log, "w") as output:
            status = subprocess.call(
                [*self.prefix, sys.executable, *arguments],
                env=env | {"RAY_prestart_worker_first_driver": "0"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        assert status == 0, log.read_text()

    def unplug(self):
        self._lab.wire(f"link set port{self.number} nomaster")

    def plug_in(self):
        self._lab.wire(f"link set port{self.number} master switch")

    def processes(self, title=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = Path(f"/proc/{process.pid}/ns/net").readlink().name == self._namespace
                if is_here and os.getpid() != process.ppid() != self.keeper.pid:
                    found += [process] * (title in " ".join(process.cmdline()))
        return found

    def power_off(self):
        def is_off():
            processes = self.processes()
            for action in (psutil.Process.suspend, psutil.Process.kill):  # none sees another go
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        action(process)
            return not processes

        until(is_off)
