"""What someone meant by a name that is no setting of the sidecar's."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from kvlink_proto import typed

# What other daemons call our settings, as `typed.bare` spells it.
_SYNONYMS = {
    "join": "seed seeds peer peers retryjoin bootstrap members",
    "listen": "port address addr bind host gossipport",
    "metrics_listen": "metrics metricsport metricsaddress metricsaddr",
    "node_name": "name node hostname nodeid",
    "tls_dir": "tls ssl certs certdir tlscert tlskey tlsca ca cert key",
}
_OF_THE_CONNECTOR = "pool weightsid httpaddress stockpeers startuptimeout lookuptimeout transports"
_OTHER_VARIABLES = "KVLINK_CONFIG", "KVLINK_ENGINE_API_KEY", "KVLINK_ROUTER_API_KEY"
# Kubernetes sets these in every pod, for each service whose name begins with kvlink.
_SERVICE_LINK = re.compile(r".*(_SERVICE_(HOST|PORT(_.+)?)|_PORT_[0-9]+_(TCP|UDP|SCTP)(_.+)?)")


def hint(name: str, keys: Collection[str], spell: Callable[[str], str]) -> str:
    """`spell` turns a key into a flag or a variable, to match how the name was given."""
    bare = typed.bare(name).removeprefix("kvlink")
    if bare in _OF_THE_CONNECTOR.split():
        return "it is the connector's, and goes in vLLM's kv_connector_extra_config"
    if bare == "loglevel":
        return "the log has no levels to choose from"
    known = (key for key, others in _SYNONYMS.items() if bare in others.split())
    if meant := next(known, None) or typed.nearest(bare, keys):
        return f"did you mean {spell(meant)!r}?"
    return "`kvlink-sidecar --help` lists the settings"


def stray_variables(environ: Mapping[str, str], keys: Collection[str]) -> Iterator[str]:
    """Their values are not shown, as one may be a secret."""
    known = {*map(variable, keys), *_OTHER_VARIABLES}
    for name, value in sorted(environ.items()):
        injected = _SERVICE_LINK.fullmatch(name) or (name.endswith("_PORT") and "://" in value)
        if re.match(r"(?i)kv_?link[_.-]", name) and name not in known and not injected:
            yield f"the variable {name!r} is ignored: {hint(name, [*keys, 'config'], variable)}"


def variable(key: str) -> str:
    return f"KVLINK_{key.upper()}"


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
