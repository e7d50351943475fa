"""What a child process does with jobs."""

import os
import signal
import sys

import jax

from t5x_lite.jobs import launch


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.size for x in leaves) / sum(x.size for x in leaves)


def run_jobs(*jobs):
    """The share of the weights and of the optimiser that one device held, for each training job."""
    results = [(job, launch.run(job, arguments)) for job, arguments in jobs]
    states = [result for job, result in results if job == "train"]
    return [list(map(share_on_one_device, (s.params, s.optimizer_state))) for s in states]


def die_before(name, job):
    """Is killed just as the job is about to give a finished file or folder that name."""

    def kill_at_rename(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_rename)
    run_jobs(job)
