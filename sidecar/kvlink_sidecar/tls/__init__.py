"""Mutual TLS between sidecars. A member is whoever holds a certificate from the CA."""

# Every certificate carries this DNS name, so that one secret can serve a whole fleet.
SERVER_NAME = "kvlink"

# The names of the files are cert-manager's.
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
