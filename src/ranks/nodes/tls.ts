/** Nodes prove to each other that they know the secret through TLS 1.3's pre-shared keys, with no certificates. */

import { hkdfSync } from "node:crypto";
import type { ConnectionOptions, TlsOptions } from "node:tls";

const IDENTITY = "octavo nodes";
/** OpenSSL pairs an external key with SHA-256. */
const PROTOCOL = { minVersion: "TLSv1.3", ciphers: "TLS_AES_128_GCM_SHA256" } as const;
const HANDSHAKE_TIMEOUT_MS = 10_000;

function keyOf(secret: string): Buffer {
  return Buffer.from(hkdfSync("sha256", secret, "", IDENTITY, 32));
}

/** It has no certificate, so no handshake succeeds without the key. */
export function serverTls(secret: string): TlsOptions {
  const key = keyOf(secret);
  return { ...PROTOCOL, pskCallback: () => key, handshakeTimeout: HANDSHAKE_TIMEOUT_MS };
}

export function clientTls(secret: string): ConnectionOptions {
  const psk = keyOf(secret);
  return {
    ...PROTOCOL,
    pskCallback: () => ({ psk, identity: IDENTITY }),
    // A server may ignore the key and show a certificate. Only then is this called, and no certificate will do.
    checkServerIdentity: () => new Error("it showed a certificate instead of the secret"),
    rejectUnauthorized: true,
  };
}
