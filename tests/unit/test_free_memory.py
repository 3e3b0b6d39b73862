"""Free memory is the least that the machine and any enclosing cgroup have left."""

import pytest

from hcrt.wire import memory

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "cg/job/step/memory.max": "max\n",
    "cg/job/memory.max": "5000\n",
    "cg/job/memory.current": "4000\n",
    "cg/job/memory.stat": "anon 3000\nshmem 700\ninactive_file 200\nactive_file 100\n",
}
VERSION_1 = {  # In a container, only the root of the tree is to be seen.
    "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/abc\n",
    "cg/memory/memory.limit_in_bytes": "6000\n",
    "cg/memory/memory.usage_in_bytes": "1000\n",
    "cg/memory/memory.stat": "total_inactive_file 50\n",
}


@pytest.mark.parametrize(
    ("files", "free"), [({"proc/self/cgroup": "0::/\n"}, 8000 * 1024), (VERSION_2, 1300), (VERSION_1, 5050)]
)
def test_the_tightest_limit_counts(tmp_path, files, free):
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path / "proc", tmp_path / "cg") == free
