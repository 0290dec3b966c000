#!/bin/sh
# Unpack Debian's Python for ARM into FOLDER, with ncnn and LiteRT. It installs nothing on the host.
# Usage: arm_setup.sh FOLDER PIP. It needs apt with the sources of Debian 12.
set -eu
folder=$1
pip=$2

unpack() {
    architecture=$1
    shift
    apt=$folder/apt-$architecture
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    options="-qq -o APT::Architecture=$architecture -o APT::Architectures=$architecture
        -o Dir::State::Lists=$apt/lists -o Dir::State::status=$apt/status -o Dir::Cache=$apt"
    apt-get $options update
    apt-get $options install --download-only --no-install-recommends python3.11 libstdc++6 libgomp1 "$@"
    for package in "$apt"/archives/*.deb; do
        dpkg --extract "$package" "$folder/$architecture"
    done
    rm -r "$apt"
}

wheels() {
    site=$folder/$1/usr/lib/python3/dist-packages
    shift
    "$pip" install --quiet --upgrade --target "$site" --python-version 3.11 --only-binary :all: --no-deps "$@"
}

unpack arm64
wheels arm64 --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux_2_28_aarch64 numpy ncnn ai-edge-litert flatbuffers typing-extensions

# ARMv7 has no wheel of NumPy or LiteRT.
unpack armhf python3-numpy
wheels armhf --platform manylinux_2_31_armv7l ncnn
