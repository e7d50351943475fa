"""Runs jobs, and prints the share of the weights that one device held in each training job.

With `kill_before`, it is killed just as it is about to give a finished file or folder that name.
"""

import json
import os
import signal
import sys

import jax

from t5x_lite.jobs import launch


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.size for x in leaves) / sum(x.size for x in leaves)


def main():
    jobs, kill_before = json.loads(sys.argv[1])

    def kill_at_rename(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(kill_before):
            os.kill(os.getpid(), signal.SIGKILL)

    if kill_before:
        sys.addaudithook(kill_at_rename)
    results = [(job, launch.run(job, arguments)) for job, arguments in jobs]
    states = [result for job, result in results if job == "train"]
    shares = [list(map(share_on_one_device, (s.params, s.optimizer_state))) for s in states]
    print(json.dumps(shares))


if __name__ == "__main__":
    main()
