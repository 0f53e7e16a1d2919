# shellcheck shell=bash
# Finds the programs that the cluster and the linters need, and installs those that are missing.

: "${tools:?}"

kubernetes_programs=(kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl etcd etcdctl runc helm)
declare -A debian_packages=(
  [buildah]=buildah [busybox]=busybox-static [ip]=iproute2 [iptables]=iptables
  [openssl]=openssl [pgrep]=procps [shellcheck]=shellcheck
  [strip]=binutils [unshare]=util-linux
)

have() {
  local program
  for program; do command -v "$program" >/dev/null || return 1; done
}

cni_directory() {
  local directory
  for directory in /usr/lib/cni /usr/libexec/cni /opt/cni/bin; do
    [[ -x $directory/bridge ]] && echo "$directory" && return
  done
  return 1
}

# CDI came with containerd 1.7.
have_containerd() {
  have containerd ctr && ! containerd --version | grep -Eq ' v?1\.[0-6]\.'
}

check() {
  local reason='' program missing=()
  for program in "${kubernetes_programs[@]}" "${!debian_packages[@]}" prometheus promtool; do
    [[ $program == shellcheck ]] || have "$program" || missing+=("$program")
  done
  have_containerd || missing+=("containerd>=1.7")
  cni_directory >/dev/null || missing+=(CNI-plugins)
  if ((EUID != 0)); then
    reason="a cluster needs root"
  elif ((${#missing[@]})); then
    reason="these are not on PATH: ${missing[*]}"
  elif ! unshare --net --mount --pid --cgroup --fork --mount-proc true 2>/dev/null; then
    reason="this machine does not allow new namespaces"
  fi
  [[ -z $reason ]] || { echo "$reason" >&2; return 1; }
}

# What cannot be installed is left for `check` to name.
install_tools() {
  if ((EUID == 0)) && have apt-get; then
    install_debian_packages || echo "cluster: could not install Debian's packages" >&2
    have_containerd || install_containerd || echo "cluster: could not install containerd" >&2
    have promtool prometheus || install_prometheus || echo "cluster: could not install Prometheus" >&2
  fi
  have gpustack-runtime || install_reader || echo "cluster: could not install gpustack-runtime" >&2
  install_conda_packages || echo "cluster: could not install Kubernetes from conda-forge" >&2
  have actionlint cargo-deny || install_from_conda linters actionlint cargo-deny ||
    echo "cluster: could not install the linters from conda-forge" >&2
}

install_debian_packages() {
  local program packages=()
  for program in "${!debian_packages[@]}"; do
    have "$program" || packages+=("${debian_packages[$program]}")
  done
  python3 -c "import ensurepip" 2>/dev/null || packages+=(python3-venv)
  cni_directory >/dev/null || packages+=(containernetworking-plugins)
  ((${#packages[@]})) || return 0
  echo "installing ${packages[*]}"
  apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
}

# Unpacked and not installed, so that no service starts and none is replaced.
install_containerd() {
  local apt=$tools/apt options=() package=containerd mirror
  echo "unpacking containerd into $tools"
  mkdir -p "$apt/lists/partial"
  options=("-oDir::State::Lists=$apt/lists" "-oDir::Cache=$apt" -oAPT::Sandbox::User=root)
  # Debian 12 has 1.6, and runs the build of Debian 13.
  if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    # shellcheck disable=SC2016 # apt expands these.
    mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
      awk '$1 == "bookworm" && !seen++ {print $2}')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
    options+=("-oDir::Etc::SourceList=$apt/sources.list" -oDir::Etc::SourceParts=/dev/null)
    package=containerd/trixie
  fi
  apt-get "${options[@]}" update -qq &&
    (cd "$apt" && apt-get "${options[@]}" download -qq "$package") &&
    dpkg -x "$apt"/containerd_*.deb "$tools/containerd" &&
    rm -r "$apt"
}

# Unpacked, because the package would start a server. After Debian 12, promtool has a package of its own.
install_prometheus() {
  echo "unpacking Prometheus into $tools"
  mkdir -p "$tools/bin" "$tools/deb"
  apt-get update -qq && (
    cd "$tools/deb"
    apt-get -oAPT::Sandbox::User=root download -qq promtool 2>/dev/null || true
    apt-get -oAPT::Sandbox::User=root download -qq prometheus &&
      for package in ./*.deb; do dpkg -x "$package" .; done
  ) && mv "$tools"/deb/usr/bin/{promtool,prometheus} "$tools/bin" && rm -r "$tools/deb"
}

# An independent reader of the vendors' libraries, to check our stand-ins against.
install_reader() {
  echo "installing gpustack-runtime into $tools"
  mkdir -p "$tools/bin"
  python3 -m venv "$tools/reader" &&
    "$tools/reader/bin/pip" install --quiet --disable-pip-version-check gpustack-runtime==0.2.6 &&
    ln -sf "$tools/reader/bin/gpustack-runtime" "$tools/bin"
}

install_conda_packages() {
  local packages=(kubernetes-helm)
  if ((EUID == 0)); then
    have "${kubernetes_programs[@]}" && return
    packages+=(kubernetes-server=1.34 kubernetes-client=1.34 etcd runc)
  else
    have helm && return
  fi
  install_from_conda conda "${packages[@]}"
}

install_from_conda() {
  local conda prefix=$tools/$1
  shift
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "cluster: install micromamba, or put the programs of these packages on PATH: $*" >&2; return 1; }
  echo "installing $* into $tools"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
}
