#!/bin/sh
# Unpack Debian's AArch64 Python, with nonlin's dependencies and mpmath, into a folder for qemu-user to run.
#   tools/fetch_aarch64.sh build/aarch64 [the host's python]
set -eu
mkdir -p "$1"
root=$(cd "$1" && pwd)
python=${2:-python3}
[ -e "$root/complete" ] && exit

mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
: > "$root/apt/status"
foreign_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" "$@"
}
foreign_apt update
foreign_apt install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# The host's versions, so that any difference is the architecture's.
pins=$("$python" -c 'from importlib.metadata import version
print(*(f"{name}=={version(name)}" for name in ("numpy", "llvmlite", "ml_dtypes", "mpmath")))')
version=$(readlink "$root/usr/bin/python3")
# shellcheck disable=SC2086
"$python" -m pip install --quiet --no-compile --target "$root/site" --only-binary :all: \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 $pins
touch "$root/complete"
