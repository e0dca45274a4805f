#!/usr/bin/env bash
# Fills a folder with an AArch64 Python, torch and llvmlite, for `make test-aarch64`.
# It needs Debian's apt and qemu-user, and no root. FOLDER/python then runs under emulation.
set -euo pipefail
folder=$(realpath -m "$1")
root=$folder/root
mkdir -p "$root" "$folder"/apt/{lists,archives}/partial
touch "$folder/apt/status"

apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
# Newer releases have /lib only as a link, which no package here brings.
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# torch crashes on the host's description of its processors. qemu looks for files in here first.
mkdir -p "$root/proc"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    printf '%s\n' "processor : $cpu" "Features : fp asimd atomics fphp asimdhp asimdrdm asimddp" \
        "CPU implementer : 0x41" "CPU architecture: 8" "CPU variant : 0x3" "CPU part : 0xd0c" \
        "CPU revision : 1" ""
done > "$root/proc/cpuinfo"

cat > "$folder/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$folder/packages:\${PYTHONPATH:-}"
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
SCRIPT
chmod +x "$folder/python"

version=$("$folder/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
platforms=(--platform manylinux2014_aarch64)
for glibc in {18..31}; do
    platforms+=(--platform "manylinux_2_${glibc}_aarch64")
done
"${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$folder/packages" \
    --python-version "$version" "${platforms[@]}" --only-binary :all: \
    --constraint "$(dirname "$0")/../constraints.txt" torch llvmlite numpy pytest
