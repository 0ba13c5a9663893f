# Runs under `sh -ex` in the container that test_systemd.py boots.
show() { systemctl show --value -p "$1" kvlink-sidecar; }
eventually() { timeout 90 sh -c "until $1; do sleep 0.2; done"; }
restarts_reach() { eventually "systemctl show -p NRestarts kvlink-sidecar | grep -x NRestarts=$1"; }
trap "journalctl -u kvlink-sidecar -u 'kvlink-engine@*' -n 60" EXIT

/clone/systemd/install.sh
systemctl start kvlink-sidecar
# Type=notify: no waiting is needed.
kvlink doctor
test "$(stat -c '%U:%G %a' /run/kvlink/sidecar.sock)" = "kvlink:kvlink 660"
eventually "systemctl status kvlink-sidecar | grep 'Status: \"joined; nodes: 1,'"
systemd-analyze security --threshold=20 kvlink-sidecar >/security.log
tail -n 1 /security.log

useradd --groups kvlink member
useradd outsider
ATTACH='
from types import SimpleNamespace
from kvlink_connector.sidecar.client import SidecarClient
party = SimpleNamespace(whole_state=list, reminders=list, on_order=print)
client = SidecarClient("/run/kvlink/sidecar.sock", party)
client.attach(5)
client.close()'
runuser -u member -- /opt/kvlink/bin/python -c "$ATTACH"
runuser -u outsider -- /opt/kvlink/bin/python -c "$ATTACH" 2>&1 | grep "in the socket's group"
runuser -u outsider -- kvlink doctor | grep "no permission to open /run/kvlink/sidecar.sock"

# The peer port admits the same users, from inside the unit's sandbox.
INSPECT='
import grpc
call = grpc.insecure_channel("127.0.0.1:7410").unary_unary("/kvlink_proto.v1.PeerService/Inspect")
call(b"", 30, [("kvlink-cluster-bin", b"default")])'
/opt/kvlink/bin/python -c "$INSPECT"
runuser -u member -- /opt/kvlink/bin/python -c "$INSPECT"
runuser -u outsider -- /opt/kvlink/bin/python -c "$INSPECT" 2>&1 | grep "may not open /run/kvlink"

directory=$(stat -c %i /run/kvlink)
kill -KILL "$(show MainPID)"
restarts_reach 1
eventually "kvlink nodes"
kill -STOP "$(show MainPID)"
restarts_reach 2
eventually "kvlink nodes"
eventually "journalctl -u kvlink-sidecar | grep 'Watchdog timeout'"
test "$(stat -c %i /run/kvlink)" = "$directory"

echo 'ENGINE=--role decode -- /bin/true' >/etc/kvlink/engines/bad
systemctl start kvlink-engine@bad || true
eventually "systemctl is-failed kvlink-engine@bad"
kvlink feed llm-d /tmp/never 2>&1 | grep "needs the extra"
/clone/systemd/install.sh --adress 1 2>&1 | grep "cannot use '--adress'"
/clone/systemd/install.sh --join 2>&1 | grep -e "--join needs a value"

# An upgrade with options: a seed that is down, so that there is a warning to log, and a stand-in
# for vLLM. What the files held before stays.
kvlink certs init /root/ca
kvlink certs issue --ca /root/ca /root/tls
echo 'cluster = "kept"' >>/etc/kvlink/sidecar.toml
echo PYTHONPATH=/clone/tests >/etc/kvlink/engines/main
ENGINE="--role decode -- /opt/kvlink/bin/python -m rig.pretend_vllm serve M \
    --kv-transfer-config '{\"engine_id\": \"E\"}'"
/clone/systemd/install.sh --certs /root/tls --join=127.0.0.1:1 --engine "$ENGINE" \
    --feed 'llm-d /var/lib/kvlink-feed/endpoints.json --pool "two words"'
kvlink status | grep "in cluster kept"
kvlink status | grep "mutual TLS"
test "$(stat -c '%U %a' /etc/kvlink/tls/tls.key)" = "kvlink 600"
systemctl is-enabled kvlink-engine@main kvlink-feed@main
eventually "journalctl -u kvlink-sidecar -p warning -o cat | grep '^no gossip with'"
eventually "kvlink ready E"
engine=$(systemctl show --value -p MainPID kvlink-engine@main)

eventually "runuser -u outsider -- grep endpoints /var/lib/kvlink-feed/endpoints.json"
systemd-analyze security --threshold=20 kvlink-feed@main >/security.log
rm /var/lib/kvlink-feed/endpoints.json
systemctl kill --signal KILL kvlink-feed@main
eventually "systemctl show -p NRestarts kvlink-feed@main | grep -x NRestarts=1"
eventually "test -e /var/lib/kvlink-feed/endpoints.json"

# The engine serves on through an upgrade with the same arguments. A feed's wrong ones are named.
/clone/systemd/install.sh --engine "$ENGINE" --feed 'vllm-router 30001' 2>&1 | grep "expected HOST:PORT"
echo 'FEED=llm-d /var/lib/kvlink-feed/endpoints.json' >/etc/kvlink/feeds/main
systemctl start kvlink-feed@main
eventually "kvlink ready E"

# A config that would not start does not cost the running sidecar.
running=$(show MainPID)
echo 'max_link = 1' >>/etc/kvlink/sidecar.toml
/clone/systemd/install.sh 2>&1 | grep "did you mean 'max_links'"
test "$(show MainPID)" = "$running"

# As at a shutdown: the engine drains first, and vLLM hears nothing until then.
engine_log="journalctl -u kvlink-engine@main -o cat"
test "$(systemctl show --value -p MainPID kvlink-engine@main)" = "$engine"
echo '{"requests": 1}' >/var/lib/kvlink-engine/busy
systemctl stop --no-block kvlink-engine@main
systemctl stop --no-block kvlink-sidecar
eventually "$engine_log | grep 'waits for 1 request to end'"
kvlink engines | grep draining
rm /var/lib/kvlink-engine/busy
systemctl stop kvlink-sidecar
eventually "$engine_log | grep -A1 'E is drained' | grep 'stopped by SIGTERM'"
test "$(systemctl show --value -p Result kvlink-engine@main)" = success
test "$(show Result)" = success
test -d /run/kvlink

/clone/systemd/install.sh --uninstall
test "$(show LoadState)" = not-found
test "$(systemctl show --value -p ActiveState kvlink-feed@main)" = inactive
test -z "$(find /etc/systemd/system -name 'kvlink*')"
test ! -e /opt/kvlink -a ! -L /usr/local/bin/kvlink -a -e /etc/kvlink/tls/tls.key
/clone/systemd/install.sh --purge
test ! -e /etc/kvlink -a ! -e /var/lib/kvlink-engine
test -z "$(getent passwd kvlink kvlink-engine)$(getent group kvlink kvlink-engine)"
trap - EXIT
set +x
echo all checks passed
