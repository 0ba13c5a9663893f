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
USAGE="usage: install.sh [--routers | --uninstall | --purge]
  (nothing)    install from this clone, or upgrade and keep the config
  --routers    the same, with what \`kvlink feed\` needs; later upgrades keep that
  --uninstall  remove it, and keep /etc/kvlink, the users and the engines' downloads
  --purge      remove those too"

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

    # As the user that will run it, who may not be able to read the interpreter or the key.
    runuser -u kvlink -- "$HOME_DIR/bin/kvlink-sidecar" --check >/dev/null ||
        fail "installed, but the sidecar cannot start, for the reason above; nothing was restarted"
    if systemctl is-active --quiet kvlink-sidecar; then
        systemctl try-restart 'kvlink-feed@*' # First, or they would wait for the sidecar.
        systemctl restart kvlink-sidecar
        echo "Upgraded and restarted."
    else
        echo "Installed. Next: systemctl enable --now kvlink-sidecar"
    fi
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

case "$#:${1:-}" in
0: | 1:--routers | 1:--uninstall | 1:--purge) ;;
1:-h | 1:--help) echo "$USAGE" && exit ;;
*) fail "$USAGE" ;;
esac
[ "$(id -u)" -eq 0 ] || fail "run this as root"
[ -d /run/systemd/system ] || fail "this machine does not run systemd"
umask 022

case "${1:-}" in
"") extra="" && install_or_upgrade ;;
--routers) extra="[routers]" && install_or_upgrade ;;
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
