"""Certificates, from authorities made for a test."""

import ssl

import trustme

import dinfer


def issue(folder, authority, name="127.0.0.1", trusting=None):
    """The files of one end, named as in a Kubernetes Secret. It trusts its own authority by default."""
    folder.mkdir()
    tls = dinfer.Tls(cert=folder / "tls.crt", key=folder / "tls.key", ca=folder / "ca.crt")
    issued = authority.issue_cert(name, key_type=trustme.KeyType.ECDSA)
    issued.cert_chain_pems[0].write_to_path(tls.cert)
    issued.private_key_pem.write_to_path(tls.key)
    (trusting or authority).cert_pem.write_to_path(tls.ca)
    return tls


def client_context(tls):
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context
