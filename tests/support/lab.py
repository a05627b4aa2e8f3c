"""Several machines on one: a real Ray cluster whose nodes each have namespaces of their own.

They hang on one switch inside an `Island`, so nothing can reach outside. The bench's own folders
are the head's. Any other machine sees its own at the same paths, unless it shares them.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.bench import Bench, until
from tests.support.gpus import GIB, StandInGpus
from tests.support.rays import Island, NoNamespace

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
_PATIENT_RAY = {"health_check_failure_threshold": 100}


def tls_variables(folder):
    """As docs/cluster.md has it."""
    key, certificate = str(folder / "tls.key"), str(folder / "tls.crt")
    names = "DNS:localhost,IP:127.0.0.1" + "".join(f",IP:10.77.0.{x}" for x in range(1, 65))
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "3650",
        "-subj",
        "/CN=ray",
    ]
    command += ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={names}"]
    subprocess.run(command, check=True, capture_output=True)
    certificates = dict.fromkeys(["RAY_TLS_SERVER_CERT", "RAY_TLS_CA_CERT"], certificate)
    return {"RAY_USE_TLS": "1", "RAY_TLS_SERVER_KEY": key, **certificates}


class Lab:
    """`bench` runs its commands on the head. Trials find `gates` at the same place everywhere."""

    def __init__(self, folder, libraries, is_ray_patient=True, has_tls=True):
        """Raises NoNamespace."""
        if not shutil.which("ip"):
            raise NoNamespace("The machines of a cluster are wired with `ip`, from iproute2")
        self.island = Island()
        self.bench, self.folder, self.libraries = Bench(folder), folder, libraries
        self.ray_settings = _PATIENT_RAY if is_ray_patient else {}
        self.gates = folder / "gates"
        self.gates.mkdir()
        self.bench.home.mkdir(0o700)
        self.machines = []
        self.bench.env |= tls_variables(folder) if has_tls else {}
        try:
            self.wire("link add switch type bridge", "link set switch up")
        except subprocess.CalledProcessError:
            self.island.close()
            raise NoNamespace("This kernel makes no bridge in a network namespace") from None

    def wire(self, *commands, prefix=None):
        command = [*(prefix or self.island.prefix), "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)

    def add(self, *cards, cpus=4, shares=(), own_pids=False):
        """Cards by their GiB. `shares` may hold "home" and "work". The first added is the head."""
        machine = Machine(self, len(self.machines), cards, cpus, shares, own_pids)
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

    def restart(self, *options):
        self.bench.run("hpd", "stop")
        return self.start(*options)

    def nodes(self):
        """Each one's fault, by name."""
        ask = (
            "from hpd.admin.control import running_pool; import json; "
            "print(json.dumps({x.name: x.fault for x in running_pool().nodes}))"
        )
        return json.loads(self.bench.run(sys.executable, "-c", ask).stdout)

    def wait_for_nodes(self, count):
        until(lambda: list(self.nodes().values()).count(None) == count, 120)

    def open(self, *gates):
        for gate in gates:
            (self.gates / gate).touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in self.machines:
            machine.power_off()
            machine.keeper.communicate()
        self.island.close()
        self.bench.close()


class Machine:
    def __init__(self, lab, number, cards, cpus, shares, own_pids):
        self._lab, self.number, self._cards, self._cpus = lab, number, cards, cpus
        self.address = f"10.77.0.{number + 1}"
        own = lab.folder / f"machine-{number}" if number else lab.folder
        self.gpus = StandInGpus(own / ".gpus", lab.libraries, cards)
        self.home = lab.bench.home if "home" in shares else own / "home"
        self.work = lab.bench.work if "work" in shares else own / "work"
        spaces = ["--net", "--mount", *["--pid", "--fork", "--mount-proc"] * own_pids]
        command = [*lab.island.prefix, "unshare", *spaces, "sh", "-c", "echo; cat"]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline() == b"\n"
        self._namespace = os.readlink(f"/proc/{self.keeper.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        keeper = psutil.Process(self.keeper.pid)
        until(lambda: "cat" in [x.name() for x in (keeper, *keeper.children(True))])
        self._holders = {x.pid for x in (keeper, *keeper.children(True))}
        enter = ["nsenter", f"--target={self.keeper.pid}", "--user", "--preserve-credentials"]
        self.prefix = [*enter, "--net"]  # the head has no mounts of its own
        if number:
            self.prefix.append("--mount")
            self.prefix += [f"--pid=/proc/{self.keeper.pid}/ns/pid_for_children"] * own_pids
            self.mount(self.gpus.folder, lab.folder / ".gpus")
            self.mount(self.home, lab.bench.home)
            self.mount(self.work, lab.bench.work)
            (own / "ray").mkdir()
            (own / "ray/ray_bootstrap_config.yaml").write_text("{}")
            self.mount(own / "ray", lab.island.home)
        lab.wire(
            f"link add port{number} type veth peer name wire netns {self.keeper.pid}",
            f"link set port{number} master switch up",
        )
        inside = "link set lo up", f"address add {self.address}/24 dev wire", "link set wire up"
        lab.wire(*inside, prefix=self.prefix)

    def mount(self, folder, place):
        folder.mkdir(0o700, exist_ok=True)
        subprocess.run([*self.prefix, "mount", "--bind", folder, place], check=True)

    def start_ray(self):
        if self.number:
            arguments = ["-c", _JOIN, self._lab.address, self.address, str(self._cpus)]
        else:
            settings = json.dumps(self._lab.ray_settings)
            arguments = ["-m", "ray.scripts.scripts", "start", "--head", "--disable-usage-stats"]
            arguments += ["--include-dashboard=false", f"--system-config={settings}"]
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

    def stop_ray(self):
        """`ray stop` ends processes by name, so it must see none but this machine's."""
        look = [*self.prefix, "readlink", "/proc/1/ns/net"]
        assert subprocess.check_output(look, text=True).strip() == self._namespace
        command = [*self.prefix, sys.executable, "-m", "ray.scripts.scripts", "stop"]
        subprocess.run(command, env=self._lab.bench.env, stdin=subprocess.DEVNULL, check=True)

    @property
    def name(self):
        """As the daemon knows it."""
        holders = json.loads((self._lab.bench.home / "nodes.json").read_text())
        return next((x for x, held in holders.items() if held["address"] == self.address), None)

    @contextlib.contextmanager
    def taken(self):
        """Someone else fills its first card meanwhile."""

        def foreign():
            cards = self._lab.bench.json("gpus")
            return next(card["foreign"] for card in cards if card["node"] == self.name)

        self.gpus.occupy(0, (self._cards[0] - 1) * GIB, busy=90)
        try:
            until(foreign)
            yield
        finally:
            self.gpus.vacate(0)

    def unplug(self):
        self._lab.wire(f"link set port{self.number} nomaster")

    def plug_in(self):
        self._lab.wire(f"link set port{self.number} master switch")

    def processes(self, title=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = Path(f"/proc/{process.pid}/ns/net").readlink().name == self._namespace
                if is_here and process.pid not in self._holders and process.ppid() != os.getpid():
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
