#!/bin/sh
# Runs the addon's tests on a CPU build with AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and GCC.
set -eu
cd "$(dirname "$0")/.."

npm run --silent prepare
cmake -S native -B build/sanitized -DOCTAVO_SANITIZE=ON -DOCTAVO_CUDA=OFF
cmake --build build/sanitized --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

# Node is not built with the sanitizer, so its runtime must load first, with the C++ library whose throws it hooks.
# Node leaves memory to the operating system at exit, which would read as leaks.
compiler=${CXX:-c++}
LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 OCTAVO_ADDON="$PWD/build/sanitized/octavo.node" \
  node node_modules/vitest/vitest.mjs run --project unit test/program/ops test/program/addon "$@"
