#!/bin/sh
# Installs or upgrades the sidecar from this clone, in /opt/kvlink. An existing config is kept.
set -eu

if [ "$(id -u)" -ne 0 ]; then
    echo "install.sh: run this as root" >&2
    exit 1
fi
here=$(cd "$(dirname "$0")" && pwd)
umask 022

"${PYTHON:-python3}" -m venv /opt/kvlink
/opt/kvlink/bin/pip install --quiet "$here/.."
ln -sf /opt/kvlink/bin/kvlink /opt/kvlink/bin/kvlink-sidecar /usr/local/bin/

install -D -m 644 "$here/kvlink.sysusers" /etc/sysusers.d/kvlink.conf
systemd-sysusers /etc/sysusers.d/kvlink.conf
[ -e /etc/kvlink/sidecar.toml ] || install -D -m 644 "$here/sidecar.toml" /etc/kvlink/sidecar.toml
install -m 644 "$here/kvlink-sidecar.service" /etc/systemd/system/
systemctl daemon-reload

echo "Installed. Next: systemctl enable --now kvlink-sidecar (or restart it, after an upgrade)"
