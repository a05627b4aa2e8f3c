"""What is synced before it counts. Only `scripts/vm-check` can show that it then survives."""

import subprocess

import pytest

from tests.support.bench import until

SPY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void note(const char *what, int fd) {
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", fd);
    FILE *log = fopen(getenv("SPY_LOG"), "a");
    fprintf(log, "%s %.*s\n", what, (int)readlink(link, path, sizeof path), path);
    fclose(log);
}
#define WATCH(name, what) \
    int name(int fd) { note(what, fd); return ((int (*)(int))dlsym(RTLD_NEXT, #name))(fd); }
WATCH(fsync, "synced") WATCH(fdatasync, "synced") WATCH(syncfs, "all")

int rename(const char *from, const char *to) {
    int result = ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "rename"))(from, to);
    if (strstr(to, "/checkpoints/")) {
        FILE *log = fopen(getenv("SPY_LOG"), "a");
        fprintf(log, "named %s\n", to);
        fclose(log);
    }
    return result;
}
"""


@pytest.fixture
def events(bench, tmp_path):
    """Every sync of every process, in order, among what scripts add to the same file."""
    library, log = tmp_path / "spy.so", bench.work / "events"
    command = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-ldl"]
    subprocess.run(command, input=SPY, text=True, check=True)
    bench.env |= {"LD_PRELOAD": str(library), "SPY_LOG": str(log)}
    bench.start()
    return lambda: log.read_text().splitlines()


def test_results_are_synced_before_the_commit_that_makes_them_count(bench, events):
    (trial,) = bench.study(
        "import os; open(os.environ['HPD_TRIAL_DIR'] + '/model', 'w').write('1'); print('done')"
    )
    assert events()[-1] == f"synced {bench.home}/hpd.db-wal"
    for path in (f"{trial['dir']}/model", trial["dir"], trial["attempts"][0]["log"]):
        assert f"synced {path}" in events()


def test_a_folder_of_many_files_is_synced_in_one_go(bench, events):
    (trial,) = bench.study(
        "import os\nfor x in range(500): open(f\"{os.environ['HPD_TRIAL_DIR']}/{x}\", 'w')"
    )
    assert f"all {trial['dir']}" in events()
    assert len(events()) < 200


def test_a_trainer_checkpoint_is_synced_before_the_older_one_is_deleted(bench, events):
    (trial,) = bench.study(
        """
        import shutil, torch
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, x):
                return (super().forward(x).sum(),)

        def rmtree(path, delete=shutil.rmtree, **options):
            print("deleted", path, file=open("events", "a"))
            delete(path, **options)

        shutil.rmtree = rmtree
        args = TrainingArguments("out", max_steps=2, save_steps=1, save_total_limit=1)
        Trainer(Model(1, 1), args, train_dataset=[{"x": torch.ones(1)}] * 16).train()
        """
    )
    synced = events().index(f"synced {trial['checkpoint']}/model.safetensors")
    assert synced < events().index("deleted out/checkpoint-1")


def test_a_checkpoint_is_synced_before_its_block_returns(bench, events):
    (trial,) = bench.study(
        """
        import hpd
        with hpd.checkpoint(1) as folder:
            (folder / "weights").write_text("1")
        print("counted", file=open("events", "a"), flush=True)
        """
    )
    # The daemon commits the news of the checkpoint while the script goes on, so its syncs may
    # fall anywhere among these.
    seen, folder = events(), f"{trial['dir']}/checkpoints"
    named, counted = seen.index(f"named {folder}/step-1"), seen.index("counted")
    for part in ("/new/weights", "/new"):
        assert any(line.endswith(part) for line in seen[:named])
    assert f"synced {folder}" in seen[named:counted]


def test_with_no_daemon_the_shim_syncs_the_exit(bench, events):
    bench.submit("open('began', 'w').write('1'); wait_for('go')")
    bench.read("began")
    bench.run("hpd", "stop")
    bench.touch("go")
    until(lambda: not bench.processes())
    assert f"synced {bench.home}/running/1.0.0.journal" in events()
