#!/usr/bin/env bash
# Makes local stand-ins for the Dockerfile's Debian and Node images, so that buildah needs no image registry.
# It names them localhost/base and localhost/node, and needs root.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
container=$(buildah from scratch)
root=$(buildah mount "$container")

debootstrap --variant=minbase bookworm "$root" >/dev/null
# What Debian's slim image leaves out.
rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,info,locale,man}/*
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --quiet "$container" localhost/base

# Like the real image, this package holds Node as one self-contained binary, which Debian and conda-forge do not.
npm pack --silent --pack-destination "$work" "node-linux-$(node -p process.arch)@24.23.0"
tar -xzf "$work"/*.tgz -C "$root/usr/local" --strip-components=1 package/bin/node
cp -r "$(dirname "$(realpath "$(command -v npm)")")/.." "$root/usr/local/lib/npm"
for tool in npm npx; do ln -s "../lib/npm/bin/$tool-cli.js" "$root/usr/local/bin/$tool"; done
if [ -n "${NODE_EXTRA_CA_CERTS:-}" ]; then
  cp "$NODE_EXTRA_CA_CERTS" "$root/etc/extra-ca.pem"
  buildah config --env NODE_EXTRA_CA_CERTS=/etc/extra-ca.pem "$container"
fi
buildah commit --quiet --rm "$container" localhost/node
