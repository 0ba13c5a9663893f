"""Both routers and their policies, with their own retries, before two prefillers and two decoders.

The engines are real `vllm serve` with a tiny model, and each router has one feed. It needs root.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import mean

import click

from prefixes.replicas import computed_tokens
from prefixes.workload import Words
from rig import model
from rig.fleet import Fleet
from rig.rollout import ROLES, Fed, deployment
from rig.routers import Smg, VllmRouter
from rig.streaming import Load
from rig.waiting import wait_equal

POLICIES = {
    VllmRouter: ("cache_aware", "round_robin", "power_of_two"),
    Smg: ("cache_aware", "round_robin", "least_load"),
}
CHATS, TURNS, CLIENTS, ROUNDS = 8, 5, 2, 2
OUTAGE = 8  # Seconds.


def chat(router, words, seed):
    """The time of each of its short answers."""
    messages, times = [{"role": "system", "content": words.text(seed, 600)}], []
    for turn in range(TURNS):
        messages.append({"role": "user", "content": words.text(f"{seed} {turn}", 100)})
        started = time.perf_counter()
        answer = router.post("chat/completions", messages=messages, max_tokens=4)
        times.append(time.perf_counter() - started)
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
    return times


def chats(arm, router, words, seed):
    """The mean time of an answer, and the tokens that each prefiller has computed."""
    before = [computed_tokens(arm.engines[name]) for name in ("P1", "P2")]
    with ThreadPoolExecutor(CLIENTS) as pool:
        times = pool.map(lambda n: chat(router, words, f"{seed} {n}"), range(CHATS))
    after = [computed_tokens(arm.engines[name]) for name in ("P1", "P2")]
    return mean(map(mean, times)), [end - start for start, end in zip(before, after, strict=True)]


@contextmanager
def losses(routers, title):
    with ExitStack() as stack:
        loads = {name: stack.enter_context(Load(router, 20)) for name, router in routers.items()}
        time.sleep(2)
        yield
        for name, load in loads.items():
            load.stop()
            click.echo(f"{title:24}{name:28}{len(load.failures)} of {load.requests} failed")


@click.command(help=__doc__)
def main():
    with Fleet() as scratch, deployment(Fed, model.write_model(scratch.folder)) as arm:
        arm.start()
        routers = {
            f"{kind.name} {policy}": kind(arm.fleet, flags=("--policy", policy), retries=True)
            for kind, policies in POLICIES.items()
            for policy in policies
        }
        feeds = [router.feed(arm.nodes["routers"]) for router in routers.values()]
        for router in routers.values():
            wait_equal(router.engines, arm.listed(*ROLES))
        words = Words(arm.model_dir)
        for number in range(ROUNDS):
            for name, router in [*routers.items()][:: -1 if number % 2 else 1]:
                seconds, computed = chats(arm, router, words, f"{name} {number}")
                click.echo(
                    f"{'Chats':24}{name:28}{seconds * 1000:.0f} ms an answer, prefillers computed "
                    f"{computed}, /v1/models gives {router.status('/v1/models')}"
                )
        with losses(routers, "The feed is frozen"):
            for signum in signal.SIGSTOP, signal.SIGCONT:
                for feed in feeds:
                    feed.signal(signum)
                time.sleep(OUTAGE if signum == signal.SIGSTOP else 2)
        with losses(routers, "A prefiller is killed"):
            arm.engines["P1"].process.kill()
            time.sleep(OUTAGE)


if __name__ == "__main__":
    main()
