import pytest

from hpd.agent import host_resources

V2 = {"proc/self/cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}
V2 |= {"a/b/memory.max": "1000", "a/memory.max": "max"}
V1 = {"proc/self/cgroup": "2:cpu,cpuacct:/a\n1:memory:/a", "memory/a/memory.limit_in_bytes": "1000"}
V1 |= {"cpu,cpuacct/a/cpu.cfs_quota_us": "100000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_the_tightest_cgroup_limit_holds(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert (host_resources.cores(tmp_path), host_resources.memory(tmp_path)) == (1, 1000)
