"""The files named check_*.py take minutes, and are left to scripts/cluster-check."""

import contextlib

import pytest

from tests.support.lab import Lab
from tests.support.rays import NoNamespace


@pytest.fixture(scope="session")
def build_lab(tmp_path_factory, stand_in_libraries):
    @contextlib.contextmanager
    def build(**options):
        try:
            lab = Lab(tmp_path_factory.mktemp("lab"), stand_in_libraries, **options)
        except NoNamespace as why:
            pytest.skip(str(why))
        with lab:
            yield lab

    return build


@pytest.fixture(scope="module")
def two_machines(build_lab):
    with build_lab() as lab:
        lab.add(24)
        lab.add(24)
        yield lab


@pytest.fixture
def lab(two_machines, request):
    """Two machines with a card each and no disk in common, and a daemon. It has the options that
    the module names as OPTIONS. Whatever a test breaks is put right for the next."""
    lab, (_, far) = two_machines, two_machines.machines
    far.plug_in()
    if not far.processes("raylet/raylet"):
        far.start_ray()
    for gate in lab.gates.iterdir():
        gate.unlink()
    lab.start(*getattr(request.module, "OPTIONS", ()))
    lab.wait_for_nodes(2)
    yield lab
    print((lab.bench.home / "hpd.log").read_text()[-2500:])
    far.plug_in()
    for study in lab.bench.json("ls") if lab.bench.titled("start --foreground") else ():
        if not study["ended"]:
            print(lab.bench.ctl("why", study["id"]).stdout)
            print(lab.bench.ctl("trials", study["id"]).stdout)
            lab.bench.ctl("cancel", study["id"])
