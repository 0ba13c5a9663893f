"""The `vllm` command, forking its processes as it does on a GPU, so that vLLM is imported once.

On a CPU it would spawn them, to pin threads to cores, which tests do not do.
"""

import multiprocessing

if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: fork

    from vllm.entrypoints.cli.main import main

    main()
