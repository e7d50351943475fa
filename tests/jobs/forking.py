"""Child processes, forked from one server so that JAX and TensorFlow are imported once."""

import multiprocessing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["t5x_lite.jobs.train"])


def _call(function, arguments, devices, connection):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", True)
    connection.send(function(*arguments))
    jax.distributed.shutdown()


def fork(function, *arguments, devices=1):
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_call, args=(function, arguments, devices, sender))
    process.start()
    return process, receiver


def finish(*children):
    """What each child's function returned, or the exit code of one that did not end well."""
    try:
        for process, _ in children:
            process.join(timeout=600)
            assert not process.is_alive()
        return [process.exitcode or receiver.recv() for process, receiver in children]
    finally:
        for process, _ in children:
            process.kill()
