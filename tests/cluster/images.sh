# shellcheck shell=bash
# Builds the node's images from this machine's busybox and C library, so that nothing is pulled.

: "${here:?}"

build_images() {
  local binaries=$1 out=$2 container
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$out" "$work/binaries"
  cp "$binaries"/{shardgate-webhook,shardgate-plugin,kubectl-shardgate} "$work/binaries"
  strip "$work"/binaries/*
  base_system "$work/root" "$work"/binaries/*

  container=$(private_buildah from scratch)
  private_buildah copy --quiet "$container" "$work/root" /
  private_buildah config --env PATH=/bin --cmd 'sh -c "trap exit TERM INT; sleep 999999 & wait"' "$container"
  private_buildah commit --quiet "$container" base >/dev/null
  # As CUDA's images do.
  private_buildah config --env NVIDIA_VISIBLE_DEVICES=all "$container"
  private_buildah commit --quiet "$container" greedy >/dev/null
  # In place of the image from which the chart copies HAMi-core.
  echo stand-in >"$work/library"
  private_buildah copy --quiet "$container" "$work/library" /k8s-vgpu/lib/nvidia/libvgpu.so.v0
  private_buildah commit --quiet "$container" hamicore >/dev/null
  private_buildah build --quiet --pull-never --isolation chroot --tag shardgate \
    --build-arg BASE_IMAGE=base --build-arg BUILD_IMAGE=base --build-context "binaries=$work/binaries" \
    --file "$here/../../Dockerfile" "$work/binaries" >/dev/null

  # Under the names that the manifests use. The base also serves as the pods' sandbox.
  rm -f "$out"/*.tar
  private_buildah push --quiet base "docker-archive:$out/busybox.tar:busybox:1.37"
  private_buildah push --quiet greedy "docker-archive:$out/greedy.tar:greedy:1"
  private_buildah push --quiet hamicore \
    "docker-archive:$out/hamicore.tar:$(grep -o 'projecthami/.*' "$here/../../manifests/chart/values.yaml")"
  private_buildah push --quiet shardgate \
    "docker-archive:$out/shardgate.tar:shardgate:$(sed -n 's/^appVersion: //p' "$here/../../manifests/chart/Chart.yaml")"
}

private_buildah() {
  buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"
}

base_system() {
  local root=$1 busybox applet library
  busybox=$(command -v busybox)
  mkdir -p "$root"/{bin,run,tmp,var}
  ln -s /run "$root/var/run"
  cp "$busybox" "$root/bin"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  for library in $(ldd "$busybox" "${@:2}" 2>/dev/null | grep -o '/[^ ]*\.so[^ ]*' | sort -u); do
    cp --parents --dereference "$library" "$root"
  done
}
