# shellcheck shell=bash
# Keeps a node apart from the machine: what it mounts, writes or configures ends with the cluster.

: "${state:=}"

is_cgroup_v2() {
  [[ -e /sys/fs/cgroup/cgroup.controllers ]]
}

# One new cgroup in each hierarchy. Under v2 only the root may have both processes and children.
node_cgroups() {
  local name=shardgate-${state##*/}-$1 controllers path
  is_cgroup_v2 && echo "/sys/fs/cgroup/$name" && return
  while IFS=: read -r _ controllers path; do
    controllers=/sys/fs/cgroup/${controllers#name=}
    [[ $controllers == */ ]] && controllers+=unified
    [[ -d $controllers ]] && echo "$controllers${path%/}/$name"
  done </proc/self/cgroup
  true
}

enter_cgroups() {
  local cgroup file
  ! is_cgroup_v2 || delegate_controllers
  node_cgroups "$1" >"$state/$1.cgroups"
  while read -r cgroup; do
    mkdir -p "$cgroup"
    if [[ $cgroup == /sys/fs/cgroup/cpuset/* ]]; then
      for file in cpuset.cpus cpuset.mems; do cat "$cgroup/../$file" >"$cgroup/$file"; done
    fi
    echo $$ >"$cgroup/cgroup.procs"
  done <"$state/$1.cgroups"
}

# Under v2, the cgroup that the node takes for its root must be empty before it can delegate.
leave_root_cgroup() {
  is_cgroup_v2 || return 0
  mkdir "$(<"$state/$1.cgroups")/system"
  echo $$ >"$(<"$state/$1.cgroups")/system/cgroup.procs"
}

# The kubelet needs controllers, such as cpuset, that systemd does not hand down until somebody asks.
delegate_controllers() {
  local controller
  for controller in $(</sys/fs/cgroup/cgroup.controllers); do
    echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
  done
}

# The arguments are files that list cgroups.
remove_cgroups() {
  local cgroup
  while read -r cgroup; do find "$cgroup" -depth -type d -delete 2>/dev/null || true; done < <(cat "$@" 2>/dev/null)
}

isolate_node() {
  local disk=$state/disks/$1
  if is_cgroup_v2; then mount_cgroup_v2; else mount_cgroup_v1; fi
  isolate_files "$disk"
  isolate_devices "$disk/dev"
  hide_accelerators "$disk"
  isolate_kernel_settings
  mount --make-rshared /
  hostname "$1"
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

mount_cgroup_v1() {
  local hierarchy name hierarchies=()
  # Links such as cpu -> cpu,cpuacct are not hierarchies of their own.
  mapfile -t hierarchies < <(find /sys/fs/cgroup -mindepth 1 -maxdepth 1 -type d)
  umount --recursive /sys/fs/cgroup
  mount -t tmpfs cgroups /sys/fs/cgroup
  for hierarchy in "${hierarchies[@]}"; do
    name=${hierarchy##*/}
    mkdir "$hierarchy"
    case $name in
      unified) mount -t cgroup2 none "$hierarchy" ;;
      systemd) mount -t cgroup -o none,name=systemd none "$hierarchy" ;;
      *) mount -t cgroup -o "$name" none "$hierarchy" ;;
    esac
  done
}

mount_cgroup_v2() {
  umount /sys/fs/cgroup
  mount -t cgroup2 none /sys/fs/cgroup
  delegate_controllers
}

isolate_files() {
  local disk=$1 directory layer
  mount -t tmpfs -o mode=755 run /run
  # The node reads the machine's files here, and writes to its own disk.
  for directory in /etc /opt /usr /var; do
    layer=$disk/layers$directory
    mkdir -p "$layer"/{upper,work}
    [[ $state/ == "$directory"/* ]] && { echo "cluster: set TMPDIR to a place outside $directory" >&2; exit 1; }
    mount -t overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" overlay "$directory"
  done
  # These start empty, even on a machine that is a node of another cluster.
  for directory in /etc/{cdi,containerd,nvidia-container-runtime} /usr/local/nvidia /var/lib/{cni,kubelet,shardgate} /var/log; do
    mkdir -p "$directory" "$disk/root$directory"
    mount --bind "$disk/root$directory" "$directory"
  done
}

# A /dev without the machine's accelerators, where tests make stand-ins.
isolate_devices() {
  if [[ ! -d $1 ]]; then
    mkdir -p "$1"/{pts,shm}
    cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} "$1"
    ln -s pts/ptmx "$1/ptmx"
  fi
  mount --bind "$1" /dev
  mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
}

# The plugin under test must not find, or load the drivers of, the machine's own cards.
hide_accelerators() {
  local path
  for path in /proc/driver /sys/bus/pci/devices /sys/class/kfd /sys/module/amdgpu \
    /opt/{dtk,hyhal,maca,mxdriver} /usr/local/{Ascend,corex,dcmi,neuware}; do
    [[ ! -d $path ]] || has_written "$1" "$path" || mount -t tmpfs hidden "$path"
  done
  for path in /usr/lib{,64,/*-linux-gnu}/lib{nvidia-ml,hgml,mtml}.so*; do
    [[ ! -f $path ]] || has_written "$1" "$path" || mount --bind /dev/null "$path"
  done
}

# Whether the node with this disk wrote a path before its last boot.
has_written() {
  local relative=${2#/}
  [[ -e $1/layers/${relative%%/*}/upper/${relative#*/} ]]
}

# The kubelet changes these for the whole machine, so it gets copies.
isolate_kernel_settings() {
  local setting
  for setting in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
    [[ -e $setting ]] || continue
    cat "$setting" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "$setting"
  done
}
