# shellcheck shell=bash
# Builds the nodes' images from this machine's busybox and C library, so that nothing is pulled.

: "${here:?}"

build_images() {
  local binaries=$1 out=$2 container
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$out" "$work/binaries"
  cp "$binaries"/{shardgate-webhook,shardgate-plugin,kubectl-shardgate} "$work/binaries"
  strip "$work"/binaries/*
  busybox_root "$work/busybox"
  debian_root "$work/debian" "$work"/binaries/*
  "$work/binaries/shardgate-plugin" limits-library >"$work/binaries/libshardgate_limits.so"

  container=$(private_buildah from scratch)
  private_buildah copy --quiet "$container" "$work/busybox" /
  private_buildah config --env PATH=/bin --cmd 'sh -c "trap exit TERM INT; sleep 999999 & wait"' "$container"
  private_buildah commit --quiet "$container" busybox >/dev/null
  private_buildah copy --quiet "$container" "$work/debian" /
  private_buildah commit --quiet "$container" base >/dev/null
  # As CUDA's images do.
  private_buildah config --env NVIDIA_VISIBLE_DEVICES=all "$container"
  private_buildah commit --quiet "$container" greedy >/dev/null
  # In place of the image from which the chart copies HAMi-core.
  link_to_driver vgpu.c "$work/libvgpu.so" -shared -fPIC -l:libcuda.so.1
  private_buildah copy --quiet "$container" "$work/libvgpu.so" /k8s-vgpu/lib/nvidia/libvgpu.so.v0
  private_buildah commit --quiet "$container" hamicore >/dev/null
  private_buildah build --quiet --pull-never --isolation chroot --tag shardgate \
    --build-arg BASE_IMAGE=base --build-arg BUILD_IMAGE=base --build-context "binaries=$work/binaries" \
    --file "$here/../../Dockerfile" "$work/binaries" >/dev/null

  # Under the names that the manifests use. Busybox also serves as the pods' sandbox.
  rm -f "$out"/*.tar
  private_buildah push --quiet busybox "docker-archive:$out/busybox.tar:busybox:1.37"
  private_buildah push --quiet base "docker-archive:$out/debian.tar:debian:13-slim"
  private_buildah push --quiet greedy "docker-archive:$out/greedy.tar:greedy:1"
  private_buildah push --quiet hamicore \
    "docker-archive:$out/hamicore.tar:$(grep -o 'projecthami/.*' "$here/../../manifests/chart/values.yaml")"
  private_buildah push --quiet shardgate \
    "docker-archive:$out/shardgate.tar:shardgate:$(sed -n 's/^appVersion: //p' "$here/../../manifests/chart/Chart.yaml")"
}

private_buildah() {
  buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"
}

# Like the real image, it has glibc but no libdl.so.2. Our busybox is static and would ignore
# /etc/ld.so.preload, so `sleep` is this machine's.
busybox_root() {
  local root=$1 busybox applet
  busybox=$(command -v busybox)
  mkdir -p "$root"/{bin,run,tmp,var,opt/driver}
  ln -s /run "$root/var/run"
  cp "$busybox" "$(type -P sleep)" "$root/bin"
  for applet in $(busybox --list | grep -vxe busybox -e sleep); do ln -s busybox "$root/bin/$applet"; done
  copy_libraries "$root" "$busybox" "$root/bin/sleep"
  # In place of the driver's libraries, which NVIDIA's toolkit would mount.
  compile driver.c "$root/opt/driver/libnvidia-ml.so.1" -shared -fPIC
  compile driver.c "$root/opt/driver/libcuda.so.1" -shared -fPIC -l:libdl.so.2 -l:librt.so.1
}

# What Debian has beyond that, the libraries of the other arguments, and our test programs.
debian_root() {
  local root=$1
  mkdir -p "$root/bin"
  cp "$(type -P bash)" "$root/bin"
  link_to_driver memory.c "$root/bin/memory"
  link_to_driver memory.c "$root/bin/memory-with-getenv" -DOWN_GETENV -rdynamic
  install -m 4755 "$root/bin/memory" "$root/bin/memory-setuid"
  compile driver.c "$work/needs" -shared -fPIC -l:lib{dl.so.2,rt.so.1,pthread.so.0,m.so.6}
  copy_libraries "$root" "$work/needs" "$root/bin/bash" "${@:2}"
}

compile() {
  cc -Wall -Wextra -Werror -o "$2" "$here/../stand-ins/$1" -Wl,--no-as-needed "${@:3}"
}

link_to_driver() {
  compile "$@" -L"$work/busybox/opt/driver" -Wl,-rpath,/opt/driver -l:libnvidia-ml.so.1
}

copy_libraries() {
  local library
  for library in $(ldd "${@:2}" 2>/dev/null | grep -o '/[^ ]*\.so[^ ]*' | sort -u); do
    cp --parents --dereference "$library" "$1"
  done
}
