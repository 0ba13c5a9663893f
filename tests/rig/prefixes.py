"""Shared prefixes on weightless engines. The functions that take a host run in it."""

from rig.waiting import wait_equal, wait_for

SLOW_PREFILL = 0.0002  # Seconds for a token. Loopback is quicker, so engines fetch.
TOKENS = "kvlink_prefix_tokens_total"


def _prefixes(host, name):
    connector = host.engines[name].core.scheduler.connector
    return getattr(connector, "_connectors", [connector])[0].connector_scheduler._prefixes


def announced(host, name):
    """None until the engine has said all that it has."""
    prefixes = _prefixes(host, name)
    busy = host.engines[name].core.scheduler.running or prefixes.needs_step
    return None if busy else set(prefixes.summary._anchors)


def heard(host, name):
    holders = list(_prefixes(host, name).fetches.holders._holders.values())
    return set().union(*(holder.anchors.copy() for holder in holders))


def assume_quick_links(host):
    """Or a fetch on a busy test machine may rightly be skipped, or be given up as late."""
    from kvlink_connector.load import fetches, fetching, speed

    speed.Pace.seconds_per_token = property(lambda pace: 1e-7)
    speed.StepTimes.short_step = 0
    fetches.Fetches._plan = lambda _, *about: fetches.Plan(*about, about[-1], 1.0)
    fetching.PATIENCE = 60


def limit_patience(host, seconds):
    from kvlink_connector.load import fetching

    fetching.PATIENCE = seconds


def cache_although_on_a_cpu(host):
    """For the sake of its MLA kernel, vLLM's CPU platform turns prefix caching off."""
    from rig import weightless

    def build(*arguments, build=weightless.build_config, **options):
        config = build(*arguments, **options)
        config.cache_config.enable_prefix_caching = True
        return config

    weightless.build_config = build


def stop_hearing(host):
    from kvlink_connector.load.holders import Holders

    Holders.on_summary = lambda *_: None


def check_no_tags_after_reading(host):
    from kvlink_connector.load.fetching import Fetching

    read = Fetching._read_tags
    Fetching._read_tags = lambda self, job, *about: () if job.seconds else read(self, job, *about)


def offers(holder):
    return wait_for(lambda: [a] if (a := ask(holder, announced)) is not None else None)[0]


def ask(engine, function):
    return engine.host.call(function, engine.name)


def wait_known(holder, *readers):
    anchors = offers(holder)
    assert anchors
    for reader in readers:
        wait_for(lambda reader=reader: anchors <= ask(reader, heard), "the summary to arrive")


def cache(holder, tokens, *readers, params=None, **options):
    """Has the holder compute the prompt, and waits until the readers know of it."""
    result = holder.run(tokens, params, **options)
    assert (result["finish"], result["wrong_bytes"]) in (("length", 0), ("stop", 0))
    wait_known(holder, *readers)
    return result


def assert_fetched(result, tokens, count):
    """So many tokens were not computed, and every byte of them is right."""
    assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    assert result["computed_tokens"] == len(tokens) - count
    assert result["compared_bytes"] > 0 or not count


def assert_counted(node, loaded=0, failed=0):
    wait_equal(
        lambda: [node.metric(TOKENS, result=r) for r in ("loaded", "failed")], [loaded, failed]
    )
