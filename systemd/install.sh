#!/bin/sh
# Installs, upgrades or removes the sidecar and the kvlink tool. PYTHON names the interpreter.
set -eu

HOME_DIR=/opt/kvlink
CONFIG=/etc/kvlink/sidecar.toml
UNIT=/etc/systemd/system/kvlink-sidecar.service
FEED_UNIT=/etc/systemd/system/kvlink-feed@.service
ENGINE_UNIT=/etc/systemd/system/kvlink-engine@.service
USERS=/etc/sysusers.d/kvlink.conf
COMPLETION=/usr/local/share/bash-completion/completions/kvlink
USAGE="usage: install.sh [OPTION]... | --uninstall | --purge
Installs from this clone, or upgrades, and keeps the settings that no option names.
  --address HOST   where the other nodes and Prometheus reach this one
  --join HOSTS     a few nodes of the fleet, separated by commas
  --certs FOLDER   ca.crt, tls.crt and tls.key, as \`kvlink certs issue\` makes them
  --engine 'ARGS'  run \`kvlink run ARGS\` as the service kvlink-engine@main
  --feed 'ARGS'    run \`kvlink feed ARGS\` as the service kvlink-feed@main, with the
                   KVLINK_ROUTER_API_KEY and KVLINK_ENGINE_API_KEY that are set now
Each of those also starts the sidecar.
  --routers        add what \`kvlink feed\` needs; later upgrades keep that
  --uninstall      remove it, and keep /etc/kvlink, the users and the engines' downloads
  --purge          remove those too"

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

install_or_upgrade() {
    here=$(cd "$(dirname "$0")" && pwd)
    python=${PYTHON:-python3}
    "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "$python is not Python 3.11+ with venv: install python3-venv, or set PYTHON"

    echo "Installing into $HOME_DIR"
    "$python" -m venv "$HOME_DIR"
    [ ! -e "$FEED_UNIT" ] || extra="[routers]"
    "$HOME_DIR/bin/pip" install --quiet --disable-pip-version-check "$(dirname "$here")$extra"
    ln -sf "$HOME_DIR/bin/kvlink" "$HOME_DIR/bin/kvlink-sidecar" /usr/local/bin/
    mkdir -p "$(dirname "$COMPLETION")"
    "$HOME_DIR/bin/kvlink" completion bash >"$COMPLETION"

    install -D -m 644 "$here/kvlink.sysusers" "$USERS"
    systemd-sysusers "$USERS"
    [ -e "$CONFIG" ] || install -D -m 644 "$here/sidecar.toml" "$CONFIG"
    install -m 644 "$here/kvlink-sidecar.service" "$UNIT"
    install -m 644 "$here/kvlink-engine@.service" "$ENGINE_UNIT"
    install -d /etc/kvlink/engines
    if [ -n "$extra" ]; then
        install -m 644 "$here/kvlink-feed@.service" "$FEED_UNIT"
        install -d /etc/kvlink/feeds
        install -d -g kvlink -m 2775 /var/lib/kvlink-feed
    fi
    systemctl daemon-reload

    unusable="installed, but the sidecar cannot start, for the reason above; nothing was restarted"
    "$HOME_DIR/bin/python" -I "$here/configure.py" "$address" "$seeds" "$certs" || fail "$unusable"
    # As the user that will run it, who may not be able to read the interpreter or the key.
    runuser -u kvlink -- "$HOME_DIR/bin/kvlink-sidecar" --check >/dev/null || fail "$unusable"
    given=$address$seeds$certs$engine$feed
    [ -z "$given" ] || systemctl enable --quiet kvlink-sidecar
    if systemctl is-active --quiet kvlink-sidecar; then
        systemctl try-restart 'kvlink-feed@*' # First, or they would wait for the sidecar.
        systemctl restart kvlink-sidecar
        echo "Upgraded and restarted."
    elif [ -n "$given" ]; then
        systemctl start kvlink-sidecar
        echo "Installed and started. Check it with: sudo kvlink doctor"
    else
        echo "Installed. Next: systemctl enable --now kvlink-sidecar"
    fi
    [ -z "$engine" ] || run_service engine ENGINE "$engine"
    [ -z "$feed" ] || run_service feed FEED "$feed"
}

set_variable() {
    line=$1=$(printf %s "$2" | tr '\n' ' ' | sed 's/\\/&&/g')
    if ! grep -qxF -e "$line" "$file"; then
        others=$(grep -v "^$1=" "$file" || true)
        printf '%s\n' "$line" ${others:+"$others"} >"$file"
        verb=restart
    fi
}

# Sets the arguments in the service's file, and keeps its variables. The same ones restart nothing.
run_service() {
    unit=kvlink-$1@main file=/etc/kvlink/$1s/main verb=start
    [ -e "$file" ] || install -m 600 /dev/null "$file" # It may come to hold an API key.
    if [ "$1" = feed ]; then
        [ -z "${KVLINK_ENGINE_API_KEY:-}" ] || set_variable KVLINK_ENGINE_API_KEY "$KVLINK_ENGINE_API_KEY"
        [ -z "${KVLINK_ROUTER_API_KEY:-}" ] || set_variable KVLINK_ROUTER_API_KEY "$KVLINK_ROUTER_API_KEY"
    fi
    set_variable "$2" "$3"
    systemctl enable --quiet "$unit"
    systemctl $verb "$unit"
    first=$(systemctl show --value -p MainPID "$unit")
    sleep 2 # Long enough for it to refuse wrong arguments, or to crash at its start.
    if [ "$first" = 0 ] || [ "$(systemctl show --value -p MainPID "$unit")" != "$first" ]; then
        journalctl --no-pager -o cat -n 8 -u "$unit" >&2
        fail "$unit did not start: correct --$1, and run this again"
    fi
    echo "Started $unit. Follow it with: sudo journalctl -fu $unit"
}

uninstall() {
    [ ! -e "$ENGINE_UNIT" ] || systemctl stop 'kvlink-engine@*' # First, so that they can drain.
    rm -f /etc/systemd/system/*.wants/kvlink-engine@*.service "$ENGINE_UNIT"
    [ ! -e "$UNIT" ] || systemctl disable --quiet --now kvlink-sidecar
    [ ! -e "$FEED_UNIT" ] || systemctl stop 'kvlink-feed@*'
    rm -f /etc/systemd/system/*.wants/kvlink-feed@*.service "$FEED_UNIT"
    rm -f "$UNIT" "$USERS" "$COMPLETION" /usr/local/bin/kvlink /usr/local/bin/kvlink-sidecar
    rm -rf "$HOME_DIR"
    systemctl daemon-reload
}

action=install extra="" address="" seeds="" certs="" engine="" feed=""
case "$#:${1:-}" in
1:--uninstall | 1:--purge) action=$1 && shift ;;
esac
while [ $# -gt 0 ]; do
    option=${1%%=*}
    case $1 in
    -h | --help) echo "$USAGE" && exit ;;
    --routers) extra="[routers]" ;;
    --address | --join | --certs | --engine | --feed) value=${2:-} && shift $(($# > 1)) ;;
    --address=* | --join=* | --certs=* | --engine=* | --feed=*) value=${1#*=} ;;
    *) fail "cannot use '$1'. $USAGE" ;;
    esac
    [ "$option" = --routers ] || [ -n "$value" ] || fail "$option needs a value"
    case $option in
    --address) address=$value ;;
    --join) seeds=${seeds:+$seeds,}$value ;;
    --certs) certs=$value ;;
    --engine) [ -z "$engine" ] || fail "--engine is for one engine: see docs/install.md for more"
        engine=$value ;;
    --feed) [ -z "$feed" ] || fail "--feed is for one feed: see docs/routers.md for more"
        feed=$value extra="[routers]" ;;
    esac
    shift
done
[ "$(id -u)" -eq 0 ] || fail "run this as root"
[ -d /run/systemd/system ] || fail "this machine does not run systemd"
umask 022

case $action in
install) install_or_upgrade ;;
--uninstall)
    uninstall
    echo "Removed. /etc/kvlink, the users and the engines' downloads are kept; --purge removes them."
    ;;
--purge)
    uninstall
    rm -rf /etc/kvlink /run/kvlink /var/lib/kvlink-feed /var/lib/kvlink-engine
    for name in kvlink-engine kvlink; do
        ! getent passwd $name >/dev/null || userdel $name
        ! getent group $name >/dev/null || groupdel $name
    done
    echo "Removed, with the config and the users."
    ;;
esac
