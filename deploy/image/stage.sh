#!/usr/bin/env bash
# Usage: stage.sh FOLDER [CMAKE_OPTION...]
# Builds Octavo and fills FOLDER with what serving loads, Node included. Run it from the root of an installed checkout.
set -euo pipefail
stage=$(realpath -m "$1")
shift
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT

cmake -S native -B "$objects" "$@"
cmake --build "$objects" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
npx tsc --noCheck --outDir "$stage/dist"
cp -r --parents bin models src/http/page/static package.json package-lock.json "$stage"
install -D -s "$objects/octavo.node" "$stage/build/octavo.node"
install -s "$(node -p process.execPath)" "$stage/bin/node"
ln -s octavo.js "$stage/bin/octavo"

cd "$stage"
npm ci --omit=dev --ignore-scripts --no-bin-links --prefer-offline
# These are dependencies only so that an installed copy can build itself.
rm -r node_modules/{typescript,@typescript,node-addon-api,node-api-headers} package-lock.json
find node_modules/tokenizers -name '*.node' ! -name "*.linux-$(node -p process.arch)-gnu.node" -delete
find node_modules -type f \( -name '*.ts' -o -name '*.[cm]ts' -o -name '*.map' \) -delete
chmod -R a+rX .
